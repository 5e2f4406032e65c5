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
  - Tutorial: tutorial.md
  - The promise: promise.md
  - Guides:
      - plan.md
      - api-bill.md
      - tables.md
      - speech.md
      - home.md
      - gateway.md
      - papers.md
  - In depth:
      - tasks.md
      - logs.md
      - students.md
      - cascades.md
      - data.md
      - models.md
      - remote.md
      - without-logprobs.md
      - metrics.md
      - rules.md
      - proxies.md
      - jobs.md
      - library.md
      - engines.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - formats.md
      - glossary.md
  - Evidence:
      - benchmarks.md
      - cascades-paper.md
      - cascades-paper-tables.md
      - proxies-paper.md
  - architecture.md
