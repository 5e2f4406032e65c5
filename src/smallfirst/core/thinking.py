"""Thinking that a model wrote into its text, which is no part of the answer."""

import re

_TAG = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]")


def without_thinking(text: str) -> str:
    """The opening tag may have been in the prompt, and thinking that never ends leaves no answer."""
    if "<" not in text and "[" not in text:
        return text
    kept: list[str] = []
    start = 0
    thinking = False
    for tag in _TAG.finditer(text):
        closes = bool(tag[1] or tag[2])
        if not thinking and closes:
            kept.clear()
        elif not thinking:
            kept.append(text[start : tag.start()])
        thinking = not closes
        start = tag.end()
    return "".join([*kept, "" if thinking else text[start:]]).strip() if start else text
