"""Times a default `compare` of 10,000 rows, made by repeating a recording's last two models under new ids."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.common import hardware, parser, timed
from smallfirst.core.hashing import digest
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.writer import writing

ROWS = 10_000


def enlarged(source, folder):
    reader = RecordingReader(source)
    examples = reader.table("examples")
    examples = examples.take(np.arange(ROWS) % len(examples))
    for name in ("id", "input_hash"):
        examples = examples.set_column(examples.column_names.index(name), name, pa.array(map(digest, range(ROWS))))
    with writing(folder) as writer:
        writer.replace("examples", [examples])
        for model in reader.manifest.models[-2:]:
            for table in (model.outputs, model.quality):
                writer.replace(table, reader.chunks(table))
        writer.update(models=reader.manifest.models[-2:], scoring=reader.manifest.scoring)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("recordings", type=Path, nargs="+")
    print(hardware())
    for source in arguments.parse_args().recordings:
        with tempfile.TemporaryDirectory() as folder:
            enlarged(source, folder)
            command = [sys.executable, "-m", "smallfirst", "compare", folder]
            print(f"{source}: {timed(subprocess.run, command, check=True, capture_output=True)[0]:.0f} s", flush=True)


if __name__ == "__main__":
    main()
