"""What `proxy fit` was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from smallfirst.core.errors import SmallfirstError, require_positive, require_seed, unknown
from smallfirst.models.local.torch_weights import PRECISIONS
from smallfirst.proxies import proxy_targets as targets
from smallfirst.proxies.head_training import Recipe
from smallfirst.proxies.losses import LOSSES
from smallfirst.proxies.proxy_head import ACTIVATIONS, POOLINGS


@dataclass(frozen=True, kw_only=True)
class ProxyOptions:
    targets: Sequence[str]
    encoder: str | None
    layers: int | None  # the encoder's first ones, or all
    tune_layers: int | None  # the last of those, or none
    pooling: str
    activation: str
    loss: str | None
    precision: str
    seed: int

    def __post_init__(self) -> None:
        require_seed(self.seed)
        require_positive(layers=self.layers, tune_layers=self.tune_layers)
        if not self.targets:
            raise SmallfirstError(f"Name what to predict with --target: {', '.join(targets.TARGETS)}.")
        for name in self.targets:
            targets.kind(name)
        if self.tune_layers and set(self.targets) == {targets.NOVELTY}:
            raise SmallfirstError("novelty imitates nothing, so there is nothing to tune for. Leave out --tune.")
        choices = {"pooling": POOLINGS, "activation": ACTIVATIONS, "loss": LOSSES, "precision": PRECISIONS}
        for name, known in choices.items():
            if getattr(self, name) not in (None, *known):
                raise unknown(name, getattr(self, name), known)

    def recipe(self, target: str) -> Recipe:
        return Recipe(self.pooling, self.activation, self.loss or targets.TARGETS[target].loss, self.seed)
