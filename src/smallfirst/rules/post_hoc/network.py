"""A trained network as plain arrays, and the targets that it is trained on."""

from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.rules.rule import LearningRows
from smallfirst.stats.deferral_curves import auroc
from smallfirst.stats.folds import portion

VALIDATION_SHARE = 0.2

Weights = dict[str, Floats]


@dataclass(frozen=True)
class TrainingSet:
    """Section 4.1: a label for right-or-wrong metrics, and the difference in quality otherwise."""

    targets: Floats
    binary: bool
    validation: Mask
    seed: int

    @classmethod
    def of(cls, learning: LearningRows) -> "TrainingSet":
        binary = bool(np.isin(learning.small, (0, 1)).all() and np.isin(learning.large, (0, 1)).all())
        # Scaling the differences changes no ranking, and lets one learning rate serve every metric.
        scaled = (learning.gain - learning.gain.mean()) / (learning.gain.std() or 1)
        targets = (learning.gain > 0).astype(np.float64) if binary else scaled
        return cls(targets, binary, portion(learning.groups, VALIDATION_SHARE, learning.seed), learning.seed)

    def loss(self, predicted: Floats) -> float:
        """The training loss, on the validation rows."""
        targets = self.targets[self.validation]
        losses = np.logaddexp(0, predicted) - targets * predicted if self.binary else (predicted - targets) ** 2
        return float(losses.mean())

    def merit(self, predicted: Floats) -> float:
        """What the paper stops early on: AUROC for a label, and the loss otherwise."""
        area = auroc(predicted, self.targets[self.validation] > 0) if self.binary else None
        return -self.loss(predicted) if area is None else area


def forward(weights: Weights, features: Floats) -> Floats:
    """ReLU layers `w0, b0, w1, ...` over the leading features, plus a `linear` term over all of them."""
    depth = sum(name.startswith("w") for name in weights)
    hidden = features[:, : len(weights["w0"])]
    for layer in range(depth):
        hidden = hidden @ weights[f"w{layer}"] + weights[f"b{layer}"]
        if layer < depth - 1:
            hidden = np.maximum(hidden, 0)
    return np.asarray(hidden[:, 0] + (features @ weights["linear"] if "linear" in weights else 0))
