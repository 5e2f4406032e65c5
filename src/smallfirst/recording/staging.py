"""Building a whole recording aside, so that a stop leaves nothing half written."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from smallfirst.core.files import only_writer
from smallfirst.recording.manifest import MANIFEST, Manifest
from smallfirst.recording.writer import LOCK, Writer, existing_manifest, writing

STAGING = ".smallfirst-staging"


@contextmanager
def building_aside(folder: Path, check: Callable[[Manifest], None]) -> Iterator[Writer]:
    """What is written takes the place of the recording in `folder`, unless `check` refuses that one.

    Only parts move. The folder itself stays, with whatever else it holds, such as .git.
    """
    check(existing_manifest(folder) or Manifest())
    created = [path for path in (folder / LOCK, folder) if not path.exists()]
    staging = folder / STAGING
    with only_writer(folder / LOCK, folder):
        try:
            before = existing_manifest(folder) or Manifest()
            check(before)  # another writer may have come and gone
            shutil.rmtree(staging, ignore_errors=True)
            with writing(staging) as staged:
                yield staged
            writer = Writer(folder, before)
            writer.update()
            writer.adopt(staged)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            for path in () if (folder / MANIFEST).exists() else created:
                with suppress(OSError):
                    path.rmdir() if path == folder else path.unlink()
