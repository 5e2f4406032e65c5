"""Models converted for CTranslate2, once each."""

import shutil
from pathlib import Path

import ctranslate2
from filelock import FileLock

from smallfirst.core.errors import first_line
from smallfirst.core.files import cache_folder
from smallfirst.core.hashing import digest
from smallfirst.core.progress import log
from smallfirst.models.checkpoints import Checkpoint, loading
from smallfirst.models.engine import Unsupported


def converted(checkpoint: Checkpoint, precision: str) -> Path:
    # The converter's version is in the key because older ones wrote wrong scales that a model then keeps.
    key = digest(checkpoint.revision, precision, ctranslate2.__version__)[:16]
    target = cache_folder() / "ct2" / f"{Path(checkpoint.model).name}-{precision}-{key}"
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.is_dir():
            _convert(checkpoint, precision, target)
    return target


def _convert(checkpoint: Checkpoint, precision: str, target: Path) -> None:
    log.info(f"Converting {checkpoint.model} to {precision} for CTranslate2. This is done once.")
    partial = Path(f"{target}.partial")
    with loading(checkpoint):
        try:
            converter = ctranslate2.converters.TransformersConverter(str(checkpoint.folder))
            converter.convert(str(partial), quantization=precision, force=True)
            partial.rename(target)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            reason = first_line(error).partition(" (supported")[0]
            raise Unsupported(
                f"CTranslate2 cannot convert {checkpoint.model} ({reason}). It runs as transformers:{checkpoint.model}."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
