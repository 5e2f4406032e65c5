"""Which encoder suits some texts: the English one, or one that is twice as slow and reads fifty languages."""

import re
from collections.abc import Sequence

import numpy as np

from smallfirst.encoders.encoder_files import fetch_encoder
from smallfirst.encoders.token_windows import WindowTokenizer

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SEARCH = "intfloat/e5-small-v2"
LARGE = "sentence-transformers/all-mpnet-base-v2"
# Commits, so that the same rows give the same student next year.
REVISIONS = {
    ENGLISH: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    SEARCH: "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    LARGE: "e8c3b32edf5434bc2275fc9bab85f82640a19130",
}

# Of one AVX2 core at int8. They are fixed, and not timed, so that the same rows give the same student anywhere.
SECONDS_PER_TOKEN = {ENGLISH: 2.1e-4, MULTILINGUAL: 4.4e-4, SEARCH: 4.4e-4, LARGE: 14.5e-4}
SAMPLE = 1000
SAMPLED_CHARACTERS = 500
MIN_WORDS = 3
MIN_KNOWN_WORDS = 0.55  # English has about nine in ten
MAX_OTHER_SCRIPT = 0.2
MAX_FOREIGN_TEXTS = 0.2
LAST_LATIN_LETTER = "\u024f"


def pick_encoder(texts: Sequence[str]) -> str:
    """This downloads the English tokenizer, and no weights."""
    tokenizer = WindowTokenizer(fetch_encoder(ENGLISH, REVISIONS[ENGLISH], network=False))
    return MULTILINGUAL if foreign_share(texts, tokenizer) > MAX_FOREIGN_TEXTS else ENGLISH


def foreign_share(texts: Sequence[str], english: WindowTokenizer) -> float:
    """The share of texts that are in another script, or whose words an English vocabulary mostly lacks."""
    rows = np.random.default_rng(0).choice(len(texts), min(len(texts), SAMPLE), replace=False)
    verdicts = [_is_foreign(texts[row][:SAMPLED_CHARACTERS], english) for row in rows]
    judged = [verdict for verdict in verdicts if verdict is not None]
    return sum(judged) / max(len(judged), 1)


def _is_foreign(text: str, english: WindowTokenizer) -> bool | None:
    words = re.findall(r"[^\W\d_]+", text)
    letters = "".join(words)
    if sum(letter > LAST_LATIN_LETTER for letter in letters) > MAX_OTHER_SCRIPT * len(letters):
        return True
    # Nearly every string of up to three letters is in the vocabulary, in any language.
    long_words = [word for word in words if len(word) > 3]
    if len(long_words) < MIN_WORDS:
        return None
    return english.pieces(long_words).count(1) < MIN_KNOWN_WORDS * len(long_words)
