"""An encoder that reads each text once, for a student that is trained again and again on one table."""

from collections.abc import Callable, Sequence

import numpy as np

from smallfirst.encoders.sentence import Encoded, SentenceEncoder

MAX_TEXTS = 100_000


class RememberingEncoder(SentenceEncoder):
    def __init__(self, encoder: SentenceEncoder) -> None:
        vars(self).update(vars(encoder))
        self._known: dict[str, tuple[object, ...]] = {}

    def encode(self, texts: Sequence[str], advance: Callable[[int], None] | None = None) -> Encoded:
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        columns = vars(super().encode(new)).values() if new else ()
        fresh = dict(zip(new, zip(*columns, strict=True), strict=True))
        rows = [self._known.get(text) or fresh[text] for text in texts]
        self._known |= fresh if len(self._known) < MAX_TEXTS else {}
        if advance:
            advance(len(texts))
        return Encoded(*map(np.array, zip(*rows, strict=True))) if rows else super().encode(texts)
