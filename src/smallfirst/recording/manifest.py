"""manifest.json: what a recording holds, and which files are part of it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from smallfirst.core.files import Stored, read_json
from smallfirst.core.model_signature import Signature
from smallfirst.core.prices import Prices
from smallfirst.data.template import Template
from smallfirst.migrations import recording_formats
from smallfirst.task.answer_types import AnswerType

MANIFEST = "manifest.json"
VERSION = 3
SCORING_VERSION = 3  # rises whenever a built-in metric is corrected

# An edited manifest cannot point outside its folder.
TableName = Annotated[str, Field(pattern=r"^[a-z]+(/\w[\w.-]*)?$")]
FolderName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class ParquetPart(Stored):
    file: Annotated[str, Field(pattern=r"^part-\d+\.parquet$")]
    rows: int


class Forcing(Stored):
    """A pass along given answers, by the model and then the other members of its ensemble."""

    along: Literal["reference", "output"]
    members: tuple[Signature, ...]


class Verifier(Stored):
    """The model that says whether another's answers are right."""

    name: str
    signature: Signature
    prices: Prices | None = None


class RecordedModel(Stored):
    """A model whose outputs were imported has no signature."""

    name: str
    folder: FolderName
    signature: Signature | None = None
    prices: Prices | None = None
    forcing: Forcing | None = None
    verifier: Verifier | None = None

    @property
    def outputs(self) -> str:
        return f"outputs/{self.folder}"

    @property
    def uncertainty(self) -> str:
        return f"uncertainty/{self.folder}"

    @property
    def quality(self) -> str:
        return f"quality/{self.folder}"


class Scoring(Stored):
    """How the qualities were made. Imported qualities may have no named metric."""

    metric: str | None = None
    picked: bool = False  # from the references, and so picked again when they change
    labels: tuple[str, ...] = ()
    agreement_with: str | None = None  # the model whose outputs stand in for references
    answer_type: AnswerType | None = None  # under the metric `same`
    version: int = 1

    @property
    def is_outdated(self) -> bool:
        return bool(self.metric) and self.version < SCORING_VERSION


class Manifest(Stored):
    format_version: int = VERSION
    template: Template = Template()
    reference: str | None = None  # the columns that were named, for later commands that leave them out
    group: str | None = None
    models: tuple[RecordedModel, ...] = ()
    scoring: Scoring = Scoring()
    imported_from: str | None = None  # a hash of the files
    imported_paths: str | None = None  # and one of their paths
    traffic: dict[str, int] | None = None  # of a gateway: how many examples had each set of decoding settings
    tables: dict[TableName, tuple[ParquetPart, ...]] = {}
    parts_written: int = 0


def read_manifest(folder: Path) -> Manifest:
    made_by = "`smallfirst record` or `smallfirst import`"
    return read_json(folder / MANIFEST, Manifest, "recording", made_by, recording_formats.MIGRATIONS)
