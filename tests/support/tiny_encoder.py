"""Sentence encoders with seeded random weights, small enough to build in every test run."""

import atexit
import json
import shutil
import string
import tempfile
from functools import cache
from pathlib import Path

WINDOW = 24
WORDS = "the my is was card money lost stolen late refund please where when what have this that with from help"


@cache
def tiny_encoder(model_type="bert", pooling="mean"):
    """The folder of a `bert`, `roberta` or `xlm-roberta`, whose tokenizer spells out all words but `WORDS`."""
    import torch
    import transformers
    from tokenizers import BertWordPieceTokenizer

    letters = string.ascii_lowercase + string.digits
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS.split(), *letters, *(f"##{letter}" for letter in letters)]
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(pieces),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=WINDOW + 2,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    # Biases start at zero and scales at one, which would hide a graph that forgot them.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    folder = Path(tempfile.mkdtemp(prefix=f"{model_type}-"))
    atexit.register(shutil.rmtree, folder)
    model.save_pretrained(folder)
    tokenizer = BertWordPieceTokenizer({piece: index for index, piece in enumerate(pieces)})
    tokenizer.enable_truncation(8)  # as published files do, at a length that is not the model's
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_cls_token": pooling == "cls"}))
    return str(folder)
