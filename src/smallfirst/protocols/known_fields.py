"""The fields of a request that an early stage can honour, or safely ignore. Any other sends it to the last model."""

from collections.abc import Collection, Mapping

from smallfirst.core.decoding_settings import NAMES
from smallfirst.core.messages import Json

UNKNOWN = "unknown fields"
Known = Mapping[str, Collection[str] | None]  # each field, with its own fields where those need checking

_ANY = ("model", "api_base", "base_url", "api_key", "stream", "tools", "tool_choice", "temperature", "top_p")
_BOOKKEEPING = ("metadata", "service_tier")
OPENAI_HINTS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "safety_identifier", "user")
_OPENAI = (*_ANY, *_BOOKKEEPING, *OPENAI_HINTS, "store", "stream_options", "parallel_tool_calls", "top_logprobs")

OF_CHAT: Known = dict.fromkeys(
    (*_OPENAI, *NAMES, "messages", "max_completion_tokens", "logprobs", "seed", "prediction", "modalities")
)
OF_RESPONSES: Known = {
    **dict.fromkeys((*_OPENAI, "input", "instructions", "include", "max_output_tokens", "max_tool_calls")),
    **dict.fromkeys(("truncation", "context_management", "client_metadata", "background")),
    "text": ("format", "verbosity"),
    "reasoning": ("effort", "summary", "generate_summary"),
}
OF_MESSAGES: Known = {
    **dict.fromkeys((*_ANY, *_BOOKKEEPING, "messages", "system", "max_tokens", "stop_sequences", "top_k", "thinking")),
    **dict.fromkeys(("cache_control", "speed", "output_format", "context_management")),
    "output_config": ("effort", "format"),
}


def unknown_in(body: Json, known: Known) -> tuple[str, ...]:
    names = []
    for name, value in body.items():
        if name not in known and value is not None:
            names.append(name)
        elif (inner := known.get(name)) and isinstance(value, dict):
            names += [f"{name}.{key}" for key, given in value.items() if key not in inner and given is not None]
    return tuple(names)
