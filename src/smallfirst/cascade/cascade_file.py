"""A cascade's saved form: cascade.json and one safetensors file."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from smallfirst.cascade.fit_summary import FitSummary
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.stage import Skip, Stage, Threshold
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored, only_writer, read_json, require_own_folder, write_json
from smallfirst.core.hashing import digest
from smallfirst.core.lazy_imports import is_import_path
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Server, Signature
from smallfirst.core.prices import Price, Prices
from smallfirst.core.progress import log
from smallfirst.core.saved_state import (
    ARRAYS_FILE,
    Arrays,
    arrays_name,
    join_state,
    read_arrays,
    remove_other_arrays,
    split_state,
    write_arrays,
)
from smallfirst.data.template import Template
from smallfirst.migrations import cascade_formats
from smallfirst.models.model_config import Config
from smallfirst.proxies.proxy_file import SavedProxy
from smallfirst.recording.manifest import Verifier
from smallfirst.rules.custom_rule import Unloaded
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule_registry import make_rule
from smallfirst.stats.calibration import Calibration
from smallfirst.students.student_engine import SavedStudentModel, StudentModel
from smallfirst.task.prompt import Prompt
from smallfirst.task.task import Task

FILE = "cascade.json"
PROXY = "proxy."  # the prefix of its arrays
STUDENT = "student."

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
    student: SavedStudentModel | None = None
    verifier: Verifier | None = None
    calibration: Calibration | None = None
    signature: Signature | None = None
    prices: Prices | None = None
    state: dict[str, Any] = {}


class SavedCascade(Stored):
    format_version: int = 3
    stages: Annotated[tuple[SavedStage, ...], Field(min_length=1)]
    template: Template
    fit: FitSummary
    policy: Policy
    task: Task
    arrays: Annotated[str, Field(pattern=ARRAYS_FILE)]
    checksum: str  # since an edit would void the promise unnoticed

    @model_validator(mode="after")
    def _ends_in_an_answer(self) -> Self:
        gated = [(stage.rule is not None, stage.threshold is not None) for stage in self.stages]
        if gated != [(True, True)] * (len(gated) - 1) + [(False, False)] or len(gated) != len(self.fit.expected.stages):
            raise ValueError("every stage but the last needs a rule and a threshold")
        return self


def _checksum(content: Json) -> str:
    return digest({name: value for name, value in content.items() if name != "checksum"})


def _verify(content: Json) -> None:
    if content["checksum"] != _checksum(content):
        raise ValueError("it has been edited")


def save(fitted: FittedCascade, folder: Path) -> None:
    saved, arrays = _saved(fitted)
    require_own_folder(folder, FILE, "cascade")
    with only_writer(folder / ".lock", folder):
        write_arrays(folder, arrays)
        write_json(folder / FILE, saved)
        remove_other_arrays(folder, saved.arrays)


def load(folder: Path, allowed_rules: Collection[str], unloaded_rules: bool = False) -> FittedCascade:
    """With `unloaded_rules` a user's rule is only named, so the cascade can be described and cannot run."""
    while True:
        written = _when_written(folder)
        saved = read_json(
            folder / FILE, SavedCascade, "cascade", "`smallfirst fit`", cascade_formats.MIGRATIONS, _verify
        )
        try:
            arrays = read_arrays(folder / saved.arrays)
            break
        except (SmallfirstError, FileNotFoundError):
            # A save may have removed the arrays since, and a later one may even have put them back.
            if _when_written(folder) == written:
                raise
    allowed = None if unloaded_rules else allowed_rules
    stages = tuple(_restored_stage(stage, arrays, allowed, folder, saved.task.prompt) for stage in saved.stages)
    if saved.task.caution:
        log.warning(f"{folder}: {saved.task.caution}")
    remembered = arrays["fitted_rows"], arrays["fitted_scores"]
    return FittedCascade(stages, saved.template, saved.fit, *remembered, saved.policy, saved.task, saved.checksum)


def _when_written(folder: Path) -> tuple[int, int] | None:
    status = (folder / FILE).stat() if (folder / FILE).is_file() else None
    return status and (status.st_ino, status.st_mtime_ns)


def identity(fitted: FittedCascade) -> str:
    """The checksum in its cascade.json, by which a recording names the cascade that served a row."""
    return fitted.checksum or _saved(fitted)[0].checksum


def fingerprint(fitted: FittedCascade, config: Config) -> str:
    """Equal for cascades that give the same answers."""
    arrays: Arrays = {}
    parts = (*_saved_stages(fitted.stages, arrays), fitted.template, fitted.policy, fitted.task)
    located = [
        config[stage.model].model_dump(exclude={*Server.model_fields, "ray"}, exclude_defaults=True)
        for stage in fitted.stages
        if not stage.signature and stage.model in config
    ]
    # Defaults are left out, so that a field added later does not change it.
    return digest([part.model_dump(mode="json", exclude_defaults=True) for part in parts], arrays_name(arrays), located)


def _saved(fitted: FittedCascade) -> tuple[SavedCascade, Arrays]:
    arrays: Arrays = {"fitted_rows": fitted.rows, "fitted_scores": fitted.first_scores}
    unsigned = SavedCascade.model_construct(
        stages=_saved_stages(fitted.stages, arrays),
        template=fitted.template,
        fit=fitted.summary,
        policy=fitted.policy,
        task=fitted.task,
        arrays=arrays_name(arrays),
        checksum="",
    )
    return unsigned.model_copy(update={"checksum": _checksum(json.loads(unsigned.model_dump_json()))}), arrays


def _saved_stages(stages: Sequence[Stage], arrays: Arrays) -> tuple[SavedStage, ...]:
    return tuple(
        SavedStage(
            model=stage.model,
            rule=stage.rule.name if stage.rule else None,
            threshold=stage.threshold.score if stage.threshold else None,
            tie=stage.threshold.tie if stage.threshold else 0.0,
            skip=_saved_skip(stage.skip, arrays) if stage.skip else None,
            student=_saved_student(stage.student, arrays) if stage.student else None,
            verifier=stage.verifier,
            calibration=stage.calibration,
            signature=stage.signature,
            prices=stage.prices,
            state=split_state(stage.rule.state(), str(index), arrays) if stage.rule else {},
        )
        for index, stage in enumerate(stages)
    )


def _saved_student(student: StudentModel, arrays: Arrays) -> SavedStudentModel:
    arrays.update({STUDENT + key: array for key, array in student.arrays.items()})
    return student.saved


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _saved_skip(skip: Skip, arrays: Arrays) -> SavedSkip:
    router = skip.router
    arrays.update({PROXY + key: array for key, array in router.arrays.items()})
    return SavedSkip(threshold=skip.threshold.score, tie=skip.threshold.tie, price=router.price, proxy=router.saved)


def _restored_skip(saved: SavedSkip, arrays: Arrays) -> Skip:
    return Skip(Router(saved.proxy, _under(PROXY, arrays), saved.price), Threshold(saved.threshold, saved.tie))


def _restored_stage(
    saved: SavedStage, arrays: Arrays, allowed: Collection[str] | None, folder: Path, prompt: Prompt
) -> Stage:
    if saved.rule is None or saved.threshold is None:
        return Stage(saved.model, saved.signature, saved.prices)
    if is_import_path(saved.rule) and allowed is not None and saved.rule not in allowed:
        raise SmallfirstError(
            f"{folder} uses the rule {saved.rule}, and loading it runs that code. If you trust it, say so with "
            f"--rule {saved.rule} (in Python, rules=[{saved.rule!r}])."
        )
    rule = Unloaded(saved.rule) if is_import_path(saved.rule) and allowed is None else make_rule(saved.rule)
    rule.restore(join_state(saved.state, arrays))
    skip = _restored_skip(saved.skip, arrays) if saved.skip else None
    student = StudentModel(saved.student, _under(STUDENT, arrays), prompt) if saved.student else None
    return Stage(
        saved.model,
        saved.signature,
        saved.prices,
        rule,
        Threshold(saved.threshold, saved.tie),
        skip,
        student,
        saved.verifier,
        saved.calibration,
    )
