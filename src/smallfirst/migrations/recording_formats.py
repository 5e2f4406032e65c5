"""A recording's manifest. Columns that an older part lacks read as empty, so its tables need no change."""

from smallfirst.core.messages import Json

# Their values are the same under versions 2 and 3 of the scoring.
UNCHANGED_METRICS = ("chrf", "wer", "bertscore", "bleurt")
BUILT_IN_METRICS = (*UNCHANGED_METRICS, "exact", "f1", "choice", "number", "json", "judge")


def _from_1(manifest: Json) -> Json:
    return manifest


def _from_2(manifest: Json) -> Json:
    """Other scores stay marked as outdated, and are made again."""
    scoring = manifest.get("scoring", {})
    kind = (scoring.get("metric") or "").partition(":")[0]
    unchanged = kind in UNCHANGED_METRICS or kind not in BUILT_IN_METRICS
    if scoring.get("version") == 2 and unchanged and not scoring.get("picked"):
        return manifest | {"scoring": scoring | {"version": 3}}
    return manifest


MIGRATIONS = (_from_1, _from_2)
