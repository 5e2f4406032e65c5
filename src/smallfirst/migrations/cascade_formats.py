"""A cascade's file. Formats 1 and 2 have no task, so one is built from what they do hold.

Where that cannot be made safe, the task gets a caution, and then the last model answers every request.
"""

import json
import math
from functools import cache
from importlib import resources
from typing import Any

from smallfirst.core.hashing import digest
from smallfirst.core.messages import Json
from smallfirst.migrations.old_tasks import task_of


def _from_1(cascade: Json) -> Json:
    """It accepted every cut-off, and knew nothing of chats: its one pattern stands for a bare text."""
    if cascade.keys() & {"policy", "form"} or cascade["checksum"] != digest(
        _signed(cascade["stages"], "cascade.SavedStage")
    ):
        raise ValueError("its stages have been edited")
    newer: Json = cascade | {"policy": {}, "form": {"patterns": [{}]}}
    return newer | {"checksum": _checksum_2(newer)}


def _from_2(cascade: Json) -> Json:
    if cascade["checksum"] != _checksum_2(cascade):
        raise ValueError("it has been edited")
    policy = {name: value for name, value in cascade.get("policy", {}).items() if value is not None}
    return {name: value for name, value in cascade.items() if name != "form"} | {
        "stages": list(map(_stage, cascade["stages"])),
        "fit": {name: value for name, value in cascade["fit"].items() if name != "settings"},
        "policy": policy,
        "task": task_of(cascade).model_dump(mode="json"),
    }


def _stage(stage: Json) -> Json:
    """A student now reads its task's slots, `auto` keeps hashes of answers, and calibrations have one form."""
    if student := stage.get("student"):
        line = student["student"]["calibration"]
        curve = {"scores": [-16, 16], "log_odds": [line["intercept"] + line["slope"] * end for end in (-16, 16)]}
        stage = stage | {"student": {"student": student["student"] | {"calibration": curve}, "reading": {}}}
    if old := stage.get("calibration"):
        log_odds = [math.log(max(chance, 1e-9) / max(1 - chance, 1e-9)) for chance in old["probabilities"]]
        stage = stage | {"calibration": {"scores": old["scores"], "log_odds": log_odds}}
    if stage.get("rule") == "auto":
        hashes = [digest(answer)[:12] for answer in stage["state"]["answers"]]
        stage = stage | {"state": stage["state"] | {"answers": hashes}}
    return stage


def _checksum_2(cascade: Json) -> str:
    signed = _signed(cascade, "cascade.Saved")
    return digest({name: value for name, value in signed.items() if name not in ("checksum", "format_version")})


def _signed(value: Any, kind: str | None) -> Any:
    """Those formats left each field's default out of their checksums."""
    if kind is None or value is None:
        return value
    if isinstance(value, list):
        return [_signed(member, kind) for member in value]
    defaults, parts = _kinds()[kind]["defaults"], _kinds()[kind].get("parts", {})
    return {
        name: _signed(inner, parts.get(name))
        for name, inner in value.items()
        if name not in defaults or inner != defaults[name]
    }


@cache
def _kinds() -> Any:
    return json.loads(resources.files(__package__).joinpath("cascade_2_defaults.json").read_text(encoding="utf-8"))


MIGRATIONS = (_from_1, _from_2)
