"""Writing a page. Templates escape every value, so users' text stays text."""

from pathlib import Path
from typing import Any

from smallfirst.core.destination_file import DestinationFile


def report_at(path: Path) -> DestinationFile:
    return DestinationFile(path, "report", "--report")


def write_page(path: Path, template: str, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("smallfirst.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with report_at(path).check().replacing() as file:
        file.write(environment.get_template(template).render(**values).encode())
