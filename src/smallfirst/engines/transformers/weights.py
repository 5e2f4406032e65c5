"""A checkpoint's weights as a torch model on a device."""

from typing import Any

import torch
import transformers

from smallfirst.engines.checkpoint import Checkpoint, loading
from smallfirst.engines.devices import torch_device
from smallfirst.engines.transformers.packing import pack

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_weights(
    kind: Any,
    checkpoint: Checkpoint,
    device: str | None,
    precision: str = "float32",
    packed: bool = True,
    **options: Any,
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that it needs and the checkpoint lacks. Only a model that is not
    `packed` can be trained.
    """
    where = torch_device(device)
    # On a CPU, torch's fused attention is five times slower for one 16-bit query than plain products.
    options = {"attn_implementation": "eager" if where.type == "cpu" and precision != "float32" else None, **options}
    with loading(checkpoint):
        model, found = kind.from_pretrained(
            checkpoint.folder, dtype=PRECISIONS[precision], output_loading_info=True, **options
        )
        model = model.to(where).eval()
    if packed:
        pack(model)
    return model, [key for key in found["missing_keys"] if "pooler" not in key]


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with loading(checkpoint):
        return transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
