site_name: smallfirst
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
exclude_docs: "*.py"
hooks:
  - docs/reference/commands.py
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start here: index.md
  - tutorial.md
  - plan.md
  - Run the gateway: [gateway.md, deploy.md]
  - tables.md
  - Speed up local models: [local-models.md, speech.md, jobs.md]
  - Reproduce the papers: [papers.md, cascades-paper.md, cascades-paper-tables.md, proxies-paper.md, proxies.md]
  - How it works: [promise.md, tasks.md, students.md, rules.md, benchmarks.md, architecture.md]
  - Reference:
      - reference/commands.md
      - reference/python.md
      - library.md
      - cascades.md
      - gateway-reference.md
      - data.md
      - logs.md
      - models.md
      - remote.md
      - metrics.md
      - formats.md
      - glossary.md
