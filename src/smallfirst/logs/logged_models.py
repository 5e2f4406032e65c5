"""The names under which logs list one model."""

import re
from collections.abc import Collection, Iterable

_SNAPSHOT = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|[0-3]\d[0-3]\d|latest)$")
_PROVIDER = re.compile(
    r"^(openai|azure|azure_ai|anthropic|gemini|vertex_ai|bedrock|groq|mistral|deepseek|(projects/.*/)?models)/"
)


def undated(name: str) -> str:
    """The name without its provider and its snapshot's date."""
    return _SNAPSHOT.sub("", _PROVIDER.sub("", name))


def common_name(logged: Iterable[str], known: Collection[str]) -> str:
    """One name for snapshots of a model: the one that the user knows it by, where there is one."""
    names = list(logged)
    stem = undated(names[0])
    candidates = [*names, stem] if len(names) == 1 else [stem, *names]
    candidates += [name for name in known if undated(name) == stem and _SNAPSHOT.sub("", name) == name]
    return next((name for name in candidates if name in known), candidates[0])
