"""Writing a page. Templates escape every value, so users' text stays text."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from smallfirst.core.destination_file import DestinationFile
from smallfirst.report.text_difference import marked

if TYPE_CHECKING:
    import jinja2


def report_at(path: Path) -> DestinationFile:
    return DestinationFile(path, "report", "--report")


def environment(*packages: str) -> "jinja2.Environment":
    """With the templates of these packages, which may extend page.html."""
    import jinja2

    made = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in (*packages, "smallfirst.report")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals["marked"] = marked
    return made


def write_page(path: Path, template: str, **values: Any) -> None:
    with report_at(path).check().replacing() as file:
        file.write(environment().get_template(template).render(**values).encode())
