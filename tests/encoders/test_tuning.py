import numpy as np
import pytest
import torch

from smallfirst.encoders.encoder_files import fetch_encoder
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.encoders.torch_encoder import TunableEncoder
from smallfirst.encoders.training_batches import shuffled_batches
from smallfirst.encoders.training_loop import Schedule, fine_tune
from tests.support.tiny_encoder import tiny_encoder

pytestmark = pytest.mark.slow

TEXTS = ["my card was stolen", "where is my refund", "the card is lost", "refund please"] * 4


def tuned(seed):
    encoder = TunableEncoder(fetch_encoder(tiny_encoder()))
    tokenized = encoder.tokenizer(TEXTS)
    targets = torch.tensor([0.5, -0.5] * 8)

    def batch_loss(rows):
        return (encoder([tokenized.ids[row] for row in rows])[:, 0] - targets[rows]).square().mean()

    return encoder, fine_tune([(encoder, 3e-3)], batch_loss, tokenized.lengths, Schedule(6, batch_rows=4), seed)


def test_tuning_learns_and_the_export_gives_the_tuned_vectors():
    encoder, losses = tuned(seed=0)
    assert losses[-1] < losses[0] / 3
    exported = SentenceEncoder.load(tiny_encoder(), graph=encoder.export())
    expected = encoder(encoder.tokenizer(TEXTS).ids).detach().numpy()
    np.testing.assert_allclose(exported.encode(TEXTS).vectors, expected, atol=1e-5)


def test_the_seed_decides_the_result():
    assert tuned(seed=1)[1] == tuned(seed=1)[1] != tuned(seed=2)[1]


def test_an_epoch_has_every_row_once():
    random = np.random.default_rng(0)
    batches = shuffled_batches(random.integers(1, 50, 1001), 8, random)
    assert sorted(np.concatenate(batches)) == list(range(1001))
    assert len(batches) == 126
