"""SmolLM2 in a real llama-server on loopback."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx2
import pytest
from safetensors.torch import load_file

from smallfirst import SmallfirstError
from smallfirst.models.checkpoints import fetch
from tests.support.helpers import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = shutil.which("llama-server") or shutil.which("llama-server", path=Path(__file__).parents[2] / ".llama/bin")


def write_model(path, kind):
    folder = fetch(MODEL).folder
    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {one["content"] for one in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        weights, own = tensor.float().numpy(), kind if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates the two halves of a head, and llama.cpp neighbouring pairs.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(folder, precision):
    """Its address."""
    if not PROGRAM:
        pytest.skip("llama-server is neither on PATH nor in .llama/bin. .ci/run installs it")
    try:
        write_model(folder / f"{precision}.gguf", gguf.GGMLQuantizationType[precision])
    except SmallfirstError as error:
        pytest.skip(str(error))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline -c 4096 -np 4 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup".split()
    with (folder / f"{precision}.log").open("w") as log:
        process = subprocess.Popen([PROGRAM, "-m", folder / f"{precision}.gguf", *flags], stdout=log, stderr=log)

    def ready():
        assert process.poll() is None, (folder / f"{precision}.log").read_text()[-2000:]
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/health").status_code == 200
        except httpx2.TransportError:
            return False

    try:
        eventually(ready)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()
