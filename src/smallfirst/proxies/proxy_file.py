"""proxy.json: all of a proxy but its weights."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from smallfirst.core.files import Stored
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.model_signature import Signature
from smallfirst.core.saved_state import ARRAYS_FILE
from smallfirst.data.template import Template

FILE = "proxy.json"
TUNED = "encoder."  # the prefix of the arrays that hold tuned weights
CLEARLY = 1.64  # standard errors
TargetName = Literal["confidence", "entropy", "mutual-information", "quality", "wer", "errors", "gain", "novelty"]


class SavedHead(Stored):
    """Correlations are on the held-out rows, but for `validation`, by which settings may be chosen."""

    loss: str
    along: str | None = None  # for an uncertainty: "reference" or "output"
    spearman: float | None = None
    pearson: float | None = None
    validation: float | None = None


class SavedProxy(Stored):
    format_version: int = 1
    models: Annotated[dict[str, Signature | None], Field(min_length=1)]
    template: Template
    encoder: str
    revision: str
    layers: Annotated[int, Field(ge=1)] | None = None  # the encoder's first ones, or all
    tuned_layers: Annotated[int, Field(ge=0)] = 0  # the last of those
    precision: Literal["float32", "bfloat16", "float16"]
    width: Annotated[int, Field(ge=1, le=65536)]
    pooling: Literal["mean", "attention"]
    activation: Literal["softmax", "relu"]
    targets: Annotated[dict[TargetName, SavedHead], Field(min_length=1)]
    learning_rows: int
    held_out_rows: int
    arrays: Annotated[str, Field(pattern=ARRAYS_FILE)] = f"arrays-{'0' * 16}.safetensors"

    def to_dict(self) -> dict[str, Any]:
        internal = {"format_version", "template", "arrays"}
        return self.model_dump(mode="json", exclude=internal) | {"models": list(self.models)}

    def __str__(self) -> str:
        rows = [
            [
                name + (f" along the {head.along}" if head.along else ""),
                head.loss,
                shown(head.spearman),
                shown(head.pearson),
            ]
            for name, head in self.targets.items()
        ]
        part = f"the first {count(self.layers, 'layer')} of " if self.layers else ""
        tuned = f" and {count(self.tuned_layers, 'tuned layer')}" if self.tuned_layers else ""
        return (
            f"A proxy for {' > '.join(self.models)}, on {part}the encoder of {self.encoder} "
            f"with {self.pooling} pooling{tuned}.\n"
            f"It learned from {count(self.learning_rows, 'row')}, and is judged on {self.held_out_rows:,} others.\n\n"
            + table(["target", "loss", "Spearman", "Pearson"], rows, left=2)
            + "".join(f"\n\n{doubt}" for doubt in self.doubts())
        )

    def doubts(self) -> list[str]:
        """Without any relation, a rank correlation has a standard error of one over the root of the rows."""
        by_chance = CLEARLY / math.sqrt(max(self.held_out_rows - 1, 1))
        return [
            f"It predicts {name} no better than chance, as far as {count(self.held_out_rows, 'row')} can tell. Do not "
            "rely on it: record more rows, or try another --encoder."
            for name, head in self.targets.items()
            if name != "novelty" and (head.spearman or 0) < by_chance
        ]
