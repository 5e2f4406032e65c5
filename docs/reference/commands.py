"""A hook for MkDocs, which adds each command's own help to commands.md."""

import typer

from smallfirst.cli.main import app


def sections(command, context):
    for name, inner in getattr(command, "commands", {}).items():
        inside = inner.context_class(inner, context, name, terminal_width=80)
        if not hasattr(inner, "commands"):
            yield f"## `{inside.command_path}`\n\n```text\n{inner.get_help(inside)}\n```"
        yield from sections(inner, inside)


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference/commands.md":
        return markdown
    command = typer.main.get_command(app)
    return "\n\n".join([markdown, *sections(command, command.context_class(command, info_name="smallfirst"))])
