import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from smallfirst.core.errors import SmallfirstError
from smallfirst.encoders.encoder_choice import ENGLISH, MULTILINGUAL, REVISIONS, pick_encoder
from smallfirst.encoders.encoder_files import network_of
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.models.checkpoints import Checkpoint
from tests.support.tiny_encoder import WINDOW, tiny_encoder

TEXTS = ["my card was stolen", "", "where is the refund please help with this", "late", "money " * 40 + "lost"]


def unit(vector):
    return (vector / vector.norm()).detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "pooling"), [("bert", "mean"), ("bert", "cls"), ("xlm-roberta", "mean")])
def test_vectors_match_transformers(model_type, pooling):
    folder = tiny_encoder(model_type, pooling)
    encoder = SentenceEncoder.load(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    states = [model(torch.tensor([ids])).last_hidden_state[0] for ids in encoder.tokenizer(TEXTS).ids]
    expected = [unit(state[0] if pooling == "cls" else state.mean(0)) for state in states]
    np.testing.assert_allclose(encoder.encode(TEXTS).vectors, expected, atol=1e-5)


def test_a_vector_does_not_depend_on_its_batch():
    encoder = SentenceEncoder.load(tiny_encoder())
    alone = np.concatenate([encoder.encode([text]).vectors for text in TEXTS])
    np.testing.assert_allclose(encoder.encode(TEXTS * 30).vectors, np.tile(alone, (30, 1)), atol=1e-6)


def test_a_long_text_keeps_its_two_ends_and_is_marked():
    encoder = SentenceEncoder.load(tiny_encoder())
    fitting = "card " * 11 + "money " * 11
    encoded = encoder.encode([fitting, "card " * 11 + "the " * 100_000 + "money " * 11, "help"])
    assert encoded.overlong.tolist() == [False, True, False]
    assert encoded.tokens.tolist() == [WINDOW, WINDOW, 3]
    np.testing.assert_allclose(encoded.vectors[0], encoded.vectors[1], atol=1e-6)


def test_no_texts_and_broken_unicode():
    encoder = SentenceEncoder.load(tiny_encoder())
    assert encoder.encode([]).vectors.shape == (0, 32)
    assert np.linalg.norm(encoder.encode(["half \ud83d"]).vectors) == pytest.approx(1)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity mask")
def test_its_threads_keep_to_the_cores_that_the_process_was_given(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    folder, allowed = tiny_encoder(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        encoder = SentenceEncoder.load(folder)
    finally:
        os.sched_setaffinity(0, allowed)
    assert encoder._session.get_session_options().intra_op_num_threads == 1


def test_a_changed_or_damaged_folder_is_refused(tmp_path):
    folder = shutil.copytree(tiny_encoder(), tmp_path / "encoder")
    revision = SentenceEncoder.load(str(folder)).files.revision
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(SmallfirstError, match="have changed"):
        SentenceEncoder.load(str(folder), revision)
    with pytest.raises(SmallfirstError, match="Cannot load the encoder"):
        SentenceEncoder.load(str(folder))
    (folder / "model.safetensors").unlink()
    with pytest.raises(SmallfirstError, match="Export it to ONNX"):
        SentenceEncoder.load(str(folder))


def test_a_hub_encoders_graph_is_kept_where_that_is_possible(tmp_path, monkeypatch):
    files = Checkpoint("someone/tiny", "a" * 40, Path(tiny_encoder()))
    (tmp_path / "file").touch()
    monkeypatch.setenv("SMALLFIRST_CACHE", str(tmp_path / "file"))
    expected = SentenceEncoder(files).encode(TEXTS).vectors
    monkeypatch.setenv("SMALLFIRST_CACHE", str(tmp_path))
    SentenceEncoder(files)
    monkeypatch.setitem(sys.modules, "smallfirst.encoders.bert_graph", None)
    np.testing.assert_array_equal(SentenceEncoder(files).encode(TEXTS).vectors, expected)


@pytest.mark.slow
def test_encoding_needs_no_torch():
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from smallfirst.encoders.sentence_encoder import SentenceEncoder;"
        "print(SentenceEncoder.load(sys.argv[1]).encode(['card']).vectors.shape)"
    )
    result = subprocess.run([sys.executable, "-c", code, tiny_encoder()], capture_output=True, text=True)
    assert result.stdout == "(1, 32)\n", result.stderr


@pytest.mark.slow
def test_the_default_encoder_matches_its_published_onnx_export():
    from_weights = SentenceEncoder.load(ENGLISH, REVISIONS[ENGLISH])
    exported = SentenceEncoder.load("Xenova/all-MiniLM-L6-v2")
    assert (network_of(exported.files).name, len(exported.files.revision)) == ("model.onnx", 40)
    np.testing.assert_allclose(from_weights.encode(TEXTS).vectors, exported.encode(TEXTS).vectors, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Gold futures settle higher", "My parcel never arrived at the café", "ok", "12345"], ENGLISH),
        (["Meine Karte wurde gestern gestohlen", "Wann kommt meine Bestellung endlich an?"], MULTILINGUAL),
        (["我的卡丢了", "My card was stolen yesterday"], MULTILINGUAL),
    ],
)
def test_the_encoder_follows_the_language(texts, expected):
    assert pick_encoder(texts) == expected
