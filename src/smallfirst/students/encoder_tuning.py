"""Fine-tuning a student's encoder to tell the answers apart. Needs smallfirst[local]."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from smallfirst.core.arrays import Ints
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.encoders.torch_encoder import TunableEncoder
from smallfirst.encoders.training_loop import Schedule, fine_tune
from smallfirst.models.local.devices import fast_at_bfloat16, torch_device

FEW_ROWS = 2500  # which get a third epoch
ENCODER_RATE = 1e-4  # at the width below; wider models take less
RATE_WIDTH = 384
CLASSIFIER_RATE = 2e-3
LOGIT_SCALE = 16.0  # vectors have length 1
LABEL_SMOOTHING = 0.1  # a large model's answers are noisy, and fitting them exactly would erase the margins
MAX_STARTING_ROWS = 2000


def tuned_graph(frozen: SentenceEncoder, texts: Sequence[str], classes: Ints, class_count: int, seed: int) -> bytes:
    """The tuned encoder as an ONNX model. The classifier that it was tuned with is thrown away."""
    device = torch_device(None)
    halved = fast_at_bfloat16(device.type)
    encoder = TunableEncoder(frozen.files).to(device)
    classifier = _nearest_mean_classifier(frozen, texts, classes, class_count, seed).to(device)
    tokenized = encoder.tokenizer(texts)
    targets = torch.from_numpy(classes).to(device)

    def batch_loss(rows: Ints) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=halved):
            vectors = encoder([tokenized.ids[row] for row in rows])
        logits = LOGIT_SCALE * classifier(vectors.float())
        return nn.functional.cross_entropy(logits, targets[rows], label_smoothing=LABEL_SMOOTHING)

    rate = ENCODER_RATE * min(RATE_WIDTH / encoder.width, 1) ** 2
    schedule = Schedule(epochs=3 if len(texts) < FEW_ROWS else 2)
    fine_tune([(encoder, rate), (classifier, CLASSIFIER_RATE)], batch_loss, tokenized.lengths, schedule, seed)
    return encoder.export(int8=True)


def _nearest_mean_classifier(
    frozen: SentenceEncoder, texts: Sequence[str], classes: Ints, class_count: int, seed: int
) -> nn.Module:
    """A start that is roughly right. A random one would spend the first epoch undoing what the encoder knows."""
    rows = np.random.default_rng(seed).permutation(len(texts))[:MAX_STARTING_ROWS]
    vectors = frozen.encode([texts[row] for row in rows]).vectors
    counts = np.bincount(classes[rows], minlength=class_count) + 1
    centre = vectors.mean(axis=0)
    means = np.zeros((class_count, frozen.width))
    np.add.at(means, classes[rows], vectors - centre)
    means /= counts[:, None]
    bias = np.log(counts) / LOGIT_SCALE - means @ centre - np.square(means).sum(axis=1) / 2
    classifier = nn.Linear(frozen.width, class_count)
    classifier.load_state_dict({"weight": torch.from_numpy(means), "bias": torch.from_numpy(bias)})
    return classifier
