"""Real architectures with seeded random weights, small enough to build in every test run."""

import atexit
import shutil
import tempfile
from functools import cache

SMALL = "google/flan-t5-small"
BASE = "google/flan-t5-base"

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _tokenizer():
    import tokenizers
    import transformers

    inner = tokenizers.ByteLevelBPETokenizer()
    text = ["It rained all week, and the river rose above the old bridge. Is the sky blue? yes no"] * 3
    inner.train_from_iterator(text, vocab_size=320, special_tokens=["<|start|>", "<|end|>"], show_progress=False)
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()),
        bos_token="<|start|>",
        eos_token="<|end|>",
        unk_token="<|start|>",
        pad_token="<|end|>",
    )


@cache
def tiny_model(kind):
    """The folder of a `llama-chat`, `gpt2`, `olmo` or `bert-regressor`."""
    import torch
    import transformers

    tokenizer = _tokenizer()
    common = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3}
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
    }
    torch.manual_seed(0)
    if kind == "llama-chat":
        tokenizer.chat_template = CHAT_TEMPLATE
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**common, **sizes, num_key_value_heads=2))
    elif kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**common, n_embd=64, n_layer=3, n_head=4))
    elif kind == "olmo":
        model = transformers.OlmoForCausalLM(transformers.OlmoConfig(**common, **sizes, pad_token_id=None))
    else:
        common["initializer_range"] = 0.02  # so that a state still tells its token
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**common, **sizes, num_labels=1))
    folder = tempfile.mkdtemp(prefix=f"{kind}-")
    atexit.register(shutil.rmtree, folder)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
