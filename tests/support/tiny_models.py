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


# As in Gemma, a turn ends with a token that only the template names. As in Qwen3, thinking has a switch.
TURNS_TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.role }}\n{{ m.content }}<|start|>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant\n{% if enable_thinking is false %}no{% endif %}{% endif %}"
)
GEMMA = {"sliding_window": 8, "head_dim": 16, "query_pre_attn_scalar": 16}
DECODERS = {
    "llama-chat": ("llama", {}),
    "llama-turns": ("llama", {}),
    "olmo": ("olmo", {"num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "phi3": ("phi3", {"sliding_window": 24}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
    "falcon-h1": ("falcon_h1", {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}),
    "mamba": ("mamba", {}),
}


def _translator(kind):
    import transformers

    if kind == "bart":
        tokenizer = _tokenizer()
    else:
        letters = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz"]
        tokenizer = transformers.NllbTokenizer(vocab={letter: at for at, letter in enumerate(letters)}, merges=[])
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    config = transformers.AutoConfig.for_model(
        "bart" if kind == "bart" else "m2m_100",
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("eos_token_id", "decoder_start_token_id"), tokenizer.eos_token_id),
        vocab_size=len(tokenizer),
        d_model=64,
        init_std=0.3,
        normalize_before=False,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if kind == "bart":  # as BART-CNN has them
        model.final_logits_bias[0, 1] = 6
        needs = {"forced_bos_token_id": 0, "forced_eos_token_id": 1, "no_repeat_ngram_size": 2, "min_length": 8}
        model.generation_config.update(**needs)
    return model, tokenizer


@cache
def tiny_model(kind):
    """The folder of one of `DECODERS`, or of a `gpt2`, `bart`, `nllb`, `bert-nli` or `bert-regressor`."""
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
    if kind in DECODERS:
        tokenizer.chat_template = {"llama-chat": CHAT_TEMPLATE, "llama-turns": TURNS_TEMPLATE}.get(kind)
        family, own = DECODERS[kind]
        settings = common | sizes | {"num_key_value_heads": 2, "pad_token_id": None} | own
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    elif kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**common, n_embd=64, n_layer=3, n_head=4))
    elif kind in ("bart", "nllb"):
        model, tokenizer = _translator(kind)
    elif kind == "bert-nli":
        labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
        named = {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**common, **sizes, **named))
    else:
        common["initializer_range"] = 0.02  # so that a state still tells its token
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**common, **sizes, num_labels=1))
    folder = tempfile.mkdtemp(prefix=f"{kind}-")
    atexit.register(shutil.rmtree, folder)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
