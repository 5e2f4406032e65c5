"""Texts as token ids that fit an encoder's window."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Ints, Mask
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.encoders.encoder_files import SENTENCE_CONFIG, TOKENIZER
from smallfirst.models.checkpoints import Checkpoint

DEFAULT_WINDOW = 256
CHARACTERS_PER_TOKEN = 32  # far above any real text, so this cut only spares the tokenizer megabytes


@dataclass(frozen=True)
class Tokenized:
    ids: list[list[int]]
    overlong: Mask

    @property
    def lengths(self) -> Ints:
        return np.array([len(ids) for ids in self.ids], dtype=np.int64)


class WindowTokenizer:
    """A text that is longer than the window keeps its two ends, where a question or a verdict usually stands."""

    def __init__(self, files: Checkpoint) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(str(files.folder / TOKENIZER))
        except Exception as error:
            raise SmallfirstError(
                f"Cannot load the tokenizer of {files.model}: {first_line(error)}. Check that its files are whole."
            ) from error
        # The file may ask for padding and cutting of its own, at another length than the model's.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        trained_on = files.settings(SENTENCE_CONFIG).get("max_seq_length") or DEFAULT_WINDOW
        positions = files.settings().get("max_position_embeddings")
        # RoBERTa spends two positions on padding.
        self.window: int = min(trained_on, positions - 2) if positions else trained_on

    def __call__(self, texts: Sequence[str]) -> Tokenized:
        most_characters = self.window * CHARACTERS_PER_TOKEN
        readable = [without_surrogates(both_ends(text, most_characters)) for text in texts]
        whole = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(readable)]
        overlong = [
            len(ids) > self.window or len(text) > most_characters for ids, text in zip(whole, texts, strict=True)
        ]
        head = self.window // 2
        # A tokenizer without special tokens gives nothing for an empty text, and a network needs one token.
        cut = [ids[:head] + ids[head - self.window :] if len(ids) > self.window else ids or [0] for ids in whole]
        return Tokenized(cut, np.array(overlong, dtype=bool))

    def token_ends(self, text: str) -> Ints:
        """Where in the text each token ends. Special tokens end with the one before."""
        offsets = self._tokenizer.encode(without_surrogates(text)).offsets
        return np.maximum.accumulate(np.array([end for _, end in offsets] or [0], dtype=np.int64))

    def pieces(self, words: Sequence[str]) -> list[int]:
        """How many tokens each word takes."""
        return [len(encoding) for encoding in self._tokenizer.encode_batch_fast(list(words), add_special_tokens=False)]


def both_ends(text: str, characters: int) -> str:
    if len(text) <= characters:
        return text
    return f"{text[: characters // 2]} {text[-(characters // 2) :]}"


def without_surrogates(text: str) -> str:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def padded(rows: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    """Ids padded on the right, and the mask of the real ones."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def batches_by_length(lengths: Ints, max_tokens: int) -> list[Ints]:
    """Positions in batches of similar length, each within `max_tokens` once padded."""
    order = np.argsort(-lengths, kind="stable")
    batches: list[Ints] = []
    start = 0
    while start < len(order):
        rows = max(1, max_tokens // int(lengths[order[start]]))
        batches.append(order[start : start + rows])
        start += rows
    return batches
