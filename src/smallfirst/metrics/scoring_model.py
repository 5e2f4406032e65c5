"""What the metrics that run a model share."""

from collections.abc import Iterator, Sequence
from typing import Any

from smallfirst.core.formatting import count
from smallfirst.core.progress import log
from smallfirst.models.batching import by_tokens
from smallfirst.models.checkpoints import fetch
from smallfirst.models.local.torch_weights import load_tokenizer, load_weights

BATCH_TOKENS = 2048
MAX_TOKENS = 512


class ScoringModel:
    """A model with its tokenizer, loaded in float32."""

    def __init__(self, name: str, kind: Any, device: str | None, **config: Any) -> None:
        checkpoint = fetch(name)
        self.name = name
        self.tokenizer = load_tokenizer(checkpoint)
        self.model, self.missing = load_weights(kind, checkpoint, device, **config)
        self.limit = min(MAX_TOKENS, self.tokenizer.model_max_length)

    def batches(self, *texts: Sequence[str]) -> Iterator[tuple[list[int], Any]]:
        """Positions and padded tensors. Like the published metrics, this reads no further than the model's limit."""
        if not texts[0]:
            return
        encoded = self.tokenizer(*map(list, texts), truncation=True, max_length=self.limit)
        lengths = dict(enumerate(map(len, encoded["input_ids"])))
        if cut := sum(length == self.limit for length in lengths.values()):
            log.warning(f"{self.name} scores only the first {self.limit} tokens of {count(cut, 'long text')}.")
        for rows in by_tokens(lengths, BATCH_TOKENS, len(lengths)):
            chosen = {name: [values[row] for row in rows] for name, values in encoded.items()}
            yield rows, self.tokenizer.pad(chosen, padding_side="right", return_tensors="pt").to(self.model.device)
