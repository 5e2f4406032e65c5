"""A BERT-like classifier at int8: its encoder on CTranslate2, and its head of two layers in NumPy."""

from collections.abc import Callable, Mapping, Sequence

import ctranslate2
import numpy as np
from safetensors import safe_open

from smallfirst.core.arrays import Floats
from smallfirst.core.model_signature import Signature
from smallfirst.models.checkpoints import Checkpoint
from smallfirst.models.engine import Hardware
from smallfirst.models.local.ct2_engine import load_model

WEIGHTS = "model.safetensors"
_ROBERTA = ("classifier.dense", np.tanh, "classifier.out_proj")
HEADS: dict[str, tuple[str, Callable[[Floats], Floats], str]] = {
    "bert": ("bert.pooler.dense", np.tanh, "classifier"),
    "distilbert": ("pre_classifier", lambda values: np.maximum(values, 0), "classifier"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def runs_at_int8(checkpoint: Checkpoint) -> bool:
    config = checkpoint.settings()
    if config.get("model_type") not in HEADS or not (checkpoint.folder / WEIGHTS).is_file():
        return False
    with safe_open(checkpoint.folder / WEIGHTS, "pt") as weights:
        has_head = f"{HEADS[config['model_type']][2]}.weight" in set(weights.keys())
    return has_head and config.get("position_embedding_type", "absolute") == "absolute"


class Int8Classifier:
    """Each token has a scale of its own, so an answer does not depend on its batch."""

    def __init__(self, checkpoint: Checkpoint, signature: Signature, hardware: Hardware) -> None:
        self._encoder = load_model(ctranslate2.Encoder, checkpoint, signature, hardware)
        self.replicas: int = self._encoder.num_encoders
        first, self._activation, second = HEADS[checkpoint.settings()["model_type"]]
        with safe_open(checkpoint.folder / WEIGHTS, "pt") as weights:
            self._first, self._second = (
                [weights.get_tensor(f"{layer}.{part}").double().numpy() for part in ("weight", "bias")]
                for layer in (first, second)
            )

    def __call__(self, inputs: Mapping[str, Sequence[list[int]]]) -> Floats:
        encoded = self._encoder.forward_batch(inputs["input_ids"], token_type_ids=inputs.get("token_type_ids"))
        states = np.asarray(encoded.last_hidden_state.to_device(ctranslate2.Device.cpu))[:, 0]
        hidden = self._activation(np.einsum("ri,oi->ro", states, self._first[0]) + self._first[1])
        return np.asarray(hidden @ self._second[0].T + self._second[1])
