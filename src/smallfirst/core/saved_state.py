"""Fitted state as readable JSON and named arrays, with no pickle."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import replacing
from smallfirst.core.hashing import file_hash

ARRAY = "$array"
ARRAYS_FILE = r"^arrays-[0-9a-f]{16}\.safetensors$"

Arrays = dict[str, Any]


def split_state(value: Any, name: str, arrays: Arrays) -> Any:
    """`value` as JSON, with each array moved into `arrays` and a reference left in its place."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[name] = np.array(value, order="C")
        return {ARRAY: name}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: split_state(item, f"{name}.{key}", arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [split_state(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
    value = value.item() if isinstance(value, np.generic) else value
    try:
        if not isinstance(value, dict):
            return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        pass
    raise SmallfirstError(
        f"Cannot save {name.partition('.')[2]}, which is {value!r:.60}. Keep a rule's attributes to finite numbers, "
        "texts, numeric NumPy arrays, and lists and text-keyed dicts of those."
    )


def join_state(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, dict):
        return (
            arrays[value[ARRAY]] if ARRAY in value else {key: join_state(item, arrays) for key, item in value.items()}
        )
    return [join_state(item, arrays) for item in value] if isinstance(value, list) else value


def _name(content: bytes) -> str:
    return f"arrays-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _name_of_file(path: Path) -> str:
    return f"arrays-{file_hash(path)[:16]}.safetensors"


def arrays_name(arrays: Arrays) -> str:
    return _name(safetensors.numpy.save(arrays))


def write_arrays(folder: Path, arrays: Arrays) -> str:
    """The file is named after its content, so the JSON that names it can be replaced in one step."""
    content = safetensors.numpy.save(arrays)
    with replacing(folder / _name(content)) as file:
        file.write(content)
    return _name(content)


def remove_other_arrays(folder: Path, kept: str) -> None:
    """Ours are named after their content, which tells them from anyone else's."""
    for path in folder.glob("arrays-*.safetensors"):
        if path.name != kept and path.is_file() and not path.is_symlink() and path.name == _name_of_file(path):
            path.unlink()


def read_arrays(path: Path) -> Arrays:
    content = path.read_bytes() if path.is_file() else b""
    if _name(content) != path.name:
        raise SmallfirstError(f"{path} is missing or damaged. Restore it from a copy, or fit again.")
    return safetensors.numpy.load(content)
