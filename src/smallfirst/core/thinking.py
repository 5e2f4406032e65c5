"""Thinking that a model wrote into its text, which is no part of the answer."""

import json
import re

_TAG = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]")
_JSON_START = re.compile(r"\s*(?:```(?:json)?\s*)?(?=[{\[])")
_JSON_END = re.compile(r"\s*(?:```\s*)?")
TRIED_TAGS = 8  # after which JSON may start


def without_thinking(text: str) -> str:
    """The opening tag may have been in the prompt, and thinking that never ends leaves no answer."""
    if "<" not in text and "[" not in text:
        return text
    kept: list[str] = []
    start = 0
    thinking = False
    for number, tag in enumerate(_TAG.finditer(text)):
        if not thinking and number < TRIED_TAGS and _is_json_from(text, start):
            break  # the tag is inside one of its strings
        closes = bool(tag[1] or tag[2])
        if not thinking and closes:
            kept.clear()
        elif not thinking:
            kept.append(text[start : tag.start()])
        thinking = not closes
        start = tag.end()
    return "".join([*kept, "" if thinking else text[start:]]).strip() if start else text


def _is_json_from(text: str, start: int) -> bool:
    if not (opening := _JSON_START.match(text, start)):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text, opening.end())
    except (ValueError, RecursionError):
        return False
    return bool(_JSON_END.fullmatch(text, end))
