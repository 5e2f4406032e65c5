"""Handing recorded rows to the peers."""

import json
import subprocess
from pathlib import Path

from benchmarks.common import environment
from smallfirst.recording.reader import RecordingReader

PACKAGES = ("ucci-router==0.1.1", "cascadeflow==1.2.0", "bargain==0.1.3")


def ask_peers(given, recording, replay, job, **arguments):
    examples = RecordingReader(recording).examples(replay.examples["id"])
    rows = [
        {name: getattr(output, name) for name in ("text", "logprobs", "tokens", "runner_up_logprobs", "finish_reason")}
        | {"prompt": example.prompt, "small": small, "large": large, "large_text": text}
        for example, output, small, large, text in zip(
            examples, replay.outputs[0], *replay.quality.tolist(), replay.outputs[1].values("text"), strict=True
        )
    ]
    command = [environment(given.out / "peers", PACKAGES) / "python", Path(__file__).with_name("worker.py")]
    sent = json.dumps({"job": job, "rows": rows, **arguments}).encode()
    return json.loads(subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout)
