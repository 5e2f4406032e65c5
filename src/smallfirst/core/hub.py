"""Which commit of a hub's model a name stands for."""

import re
from pathlib import Path


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def commit_of(model: str, revision: str | None) -> str:
    """The one that the files are served from, as transformers finds it. A mirror's model page may name another."""
    from huggingface_hub import hf_hub_download

    if revision and is_commit(revision):
        return revision
    return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
