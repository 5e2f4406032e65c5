"""An encoder's stack of layers: cutting it short, and putting tuned weights into it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from smallfirst.core.errors import SmallfirstError


def stack_of(model: Any) -> nn.ModuleList:
    """The list of layers that the model runs in turn."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    outermost = [module for name, module in lists.items() if not any(name.startswith(f"{other}.") for other in lists)]
    # ALBERT runs one shared layer many times, and XLM keeps a list for each part of a layer.
    if len(outermost) != 1 or len(outermost[0]) != model.config.num_hidden_layers:
        raise not_a_stack(model)
    return outermost[0]


def not_a_stack(model: Any) -> SmallfirstError:
    return SmallfirstError(
        f"An encoder of the type {model.config.model_type} is not a plain stack of layers, so it cannot be cut or "
        "tuned. Name another with --encoder, or leave out --layers and --tune."
    )


def keep_first(model: Any, layers: int) -> None:
    stack = stack_of(model)
    if layers > len(stack):
        raise SmallfirstError(f"--layers is {layers}, and the encoder has {len(stack)}. Give at most that.")
    del stack[layers:]
    model.config.num_hidden_layers = layers


def keep_last(model: Any, layers: int) -> None:
    """What remains is right only when it is given the states that the dropped layers made."""
    stack = stack_of(model)
    # T5 keeps the position bias of every layer in its first.
    for name, attention in stack[0].named_modules():
        if getattr(attention, "has_relative_attention_bias", False):
            heir = stack[-layers].get_submodule(name)
            heir.relative_attention_bias = attention.relative_attention_bias
            heir.has_relative_attention_bias = attention.has_relative_attention_bias
    del stack[:-layers]
    model.config.num_hidden_layers = layers


def put_weights(model: Any, weights: Mapping[str, Any]) -> None:
    """Replace the named weights, and leave the others as published."""
    try:
        unknown = model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, strict=False)[1]
    except RuntimeError:
        unknown = list(weights)
    if unknown:
        raise SmallfirstError("The proxy's tuned weights do not match its encoder. Restore it, or fit again.")
