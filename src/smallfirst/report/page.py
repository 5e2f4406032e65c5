"""Writing a page. Templates escape every value, so users' text stays text."""

from pathlib import Path
from typing import Any

import jinja2

from smallfirst.core.files import replacing


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("smallfirst.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with replacing(path) as file:
        file.write(environment.get_template(template).render(**values).encode())
