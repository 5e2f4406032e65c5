"""A cascade's saved form: cascade.json and one safetensors file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from smallfirst.cascade.stage import Skip, Stage, Threshold
from smallfirst.cascade.summary import Summary
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.hashing import digest
from smallfirst.core.imports import is_import_path
from smallfirst.core.prices import Price, Prices
from smallfirst.core.signature import Signature
from smallfirst.core.state import ARRAYS_FILE, Arrays, join_state, split_state
from smallfirst.data.template import Template
from smallfirst.proxies.saved import Saved as SavedProxy
from smallfirst.rules.registry import make_rule
from smallfirst.rules.router import Router

FILE = "cascade.json"
PROXY = "proxy."  # the prefix of its arrays

Finite = Annotated[float, Field(allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class SavedSkip(Stored):
    threshold: Finite
    tie: Share = 0.0
    price: Price | None = None
    proxy: SavedProxy


class SavedStage(Stored):
    model: str
    rule: str | None = None
    threshold: Finite | None = None
    tie: Share = 0.0
    skip: SavedSkip | None = None
    signature: Signature | None = None
    prices: Prices | None = None
    state: dict[str, Any] = {}


class Saved(Stored):
    format_version: int = 1
    stages: Annotated[tuple[SavedStage, ...], Field(min_length=1)]
    template: Template
    fit: Summary
    arrays: Annotated[str, Field(pattern=ARRAYS_FILE)]
    checksum: str  # of the stages, since an edit to them would void the promise unnoticed

    @model_validator(mode="after")
    def _ends_in_an_answer(self) -> Self:
        gated = [(stage.rule is not None, stage.threshold is not None) for stage in self.stages]
        if gated != [(True, True)] * (len(gated) - 1) + [(False, False)] or len(gated) != len(self.fit.expected.stages):
            raise ValueError("every stage but the last needs a rule and a threshold")
        if self.checksum != checksum(self.stages):
            raise ValueError("its stages have been edited")
        return self


def checksum(stages: Sequence[SavedStage]) -> str:
    # Defaults are left out, so that a field added later does not change it.
    return digest([stage.model_dump(mode="json", exclude_defaults=True) for stage in stages])


def saved_stages(stages: Sequence[Stage], arrays: Arrays) -> tuple[SavedStage, ...]:
    return tuple(
        SavedStage(
            model=stage.model,
            rule=stage.rule.name if stage.rule else None,
            threshold=stage.threshold.score if stage.threshold else None,
            tie=stage.threshold.tie if stage.threshold else 0.0,
            skip=_saved_skip(stage.skip, arrays) if stage.skip else None,
            signature=stage.signature,
            prices=stage.prices,
            state=split_state(stage.rule.state(), str(index), arrays) if stage.rule else {},
        )
        for index, stage in enumerate(stages)
    )


def _saved_skip(skip: Skip, arrays: Arrays) -> SavedSkip:
    router = skip.router
    arrays.update({PROXY + key: array for key, array in router.arrays.items()})
    return SavedSkip(threshold=skip.threshold.score, tie=skip.threshold.tie, price=router.price, proxy=router.saved)


def _restored_skip(saved: SavedSkip, arrays: Arrays) -> Skip:
    own = {key.removeprefix(PROXY): array for key, array in arrays.items() if key.startswith(PROXY)}
    return Skip(Router(saved.proxy, own, saved.price), Threshold(saved.threshold, saved.tie))


def restored_stage(saved: SavedStage, arrays: Arrays, allowed: Collection[str], folder: Path) -> Stage:
    if saved.rule is None or saved.threshold is None:
        return Stage(saved.model, saved.signature, saved.prices)
    if is_import_path(saved.rule) and saved.rule not in allowed:
        raise SmallfirstError(
            f"{folder} uses the rule {saved.rule}, and loading it runs that code. If you trust it, say so with "
            f"--rule {saved.rule} (in Python, rules=[{saved.rule!r}])."
        )
    rule = make_rule(saved.rule)
    rule.restore(join_state(saved.state, arrays))
    skip = _restored_skip(saved.skip, arrays) if saved.skip else None
    return Stage(saved.model, saved.signature, saved.prices, rule, Threshold(saved.threshold, saved.tie), skip)
