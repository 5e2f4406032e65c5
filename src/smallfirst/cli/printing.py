"""Results on standard output."""

import json
import sys
from typing import Any

import smallfirst as sf


def show(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if as_json else result)


def show_job(summary: Any) -> None:
    """Rows that failed make the exit status 2, though the job went on."""
    print(summary, file=sys.stderr if str(summary.path) in ("-", "/dev/stdout") else sys.stdout)
    require_no_errors(summary)


def require_no_errors(summary: Any) -> None:
    if summary.errors:
        raise sf.SmallfirstError(f"{summary.errors:,} of the rows failed. The first is {summary.first_error}")


def show_recording(recording: "sf.Recording") -> None:
    print(f"{recording.path} has {len(recording):,} examples, with outputs from {', '.join(recording.models)}.")
    require_no_errors(recording)
