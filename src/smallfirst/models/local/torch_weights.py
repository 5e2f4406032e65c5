"""A checkpoint's weights as a torch model on a device.

Linear layers are laid out for oneDNN once, which doubles the speed of the small products that decoding is made of.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from smallfirst.models.checkpoints import Checkpoint, loading
from smallfirst.models.local.devices import torch_device

# Architectures that only call their linear layers, and never compute with a layer's weight themselves.
PACKABLE = {"t5", "mt5", "llama", "mistral", "qwen2"}
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)  # noqa: SLF001
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")  # noqa: SLF001
        return result


def pack(model: Any) -> None:
    if (
        model.device.type != "cpu"
        or model.config.model_type not in PACKABLE
        or not torch.backends.mkldnn.is_available()
    ):
        return
    if model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):  # noqa: SLF001
        for parent in [module for module in model.modules() if any(module.children())]:
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    setattr(parent, name, PackedLinear(child))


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
