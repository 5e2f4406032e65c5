"""The ways to do one job: ours, and the peers' as people call them.

Each loads its model and tokenises within its time, runs on all cores, and gives the texts.
"""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ctranslate2
import torch
import transformers

import smallfirst as sf
from smallfirst.models.checkpoints import fetch
from smallfirst.models.local.ct2_conversion import converted
from smallfirst.recording.replay import load_replay

BATCH = 32


@dataclass(frozen=True)
class Job:
    model: str
    examples: list
    max_new_tokens: int

    @property
    def folder(self):
        return fetch(self.model).folder

    @property
    def converted(self):
        return str(converted(fetch(self.model), "int8"))

    @property
    def rows(self):
        return [{"audio": one.audio} if one.audio else {"prompt": one.prompt} for one in self.examples]

    @property
    def prompts(self):
        return [one.prompt for one in self.examples]


def record(job, **options):
    with tempfile.TemporaryDirectory() as folder:
        sf.record(
            job.rows, [job.model], folder, metric="exact", max_new_tokens=job.max_new_tokens, device="cpu", **options
        )
        return load_replay(folder).outputs[0].values("text")


def run(cascade, rows):
    """The lines that a freshly loaded cascade writes."""
    with tempfile.TemporaryDirectory() as folder:
        summary = sf.run(cascade, rows, f"{folder}/out.jsonl", device="cpu")
        return [json.loads(line) for line in summary.path.read_bytes().splitlines()]


def translator(job):
    """int8, sorted batches, no log-probs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.folder)
    model = ctranslate2.Translator(job.converted, intra_threads=os.cpu_count())
    inputs = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(job.prompts).input_ids]
    results = model.translate_batch(inputs, max_batch_size=BATCH, beam_size=1, max_decoding_length=job.max_new_tokens)
    ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def generator(job):
    """int8, sorted batches, no log-probs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.folder)
    model = ctranslate2.Generator(job.converted, intra_threads=os.cpu_count())
    chats = tokenizer.apply_chat_template(
        [[turn.stored() for turn in one.chat(None)] for one in job.examples], add_generation_prompt=True
    )
    inputs = [tokenizer.convert_ids_to_tokens(ids) for ids in chats["input_ids"]]
    results = model.generate_batch(
        inputs, max_batch_size=BATCH, max_length=job.max_new_tokens, include_prompt_in_result=False
    )
    return tokenizer.batch_decode([result.sequences_ids[0] for result in results], skip_special_tokens=True)


def generate(job, signals=False):
    """float32, sorted batches. With `signals` it keeps what our transformers engine makes its signals from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.folder, dtype=torch.float32)
    prompts, texts = sorted(job.prompts, key=lambda prompt: len(tokenizer(prompt).input_ids)), {}
    options = {"return_dict_in_generate": True, "output_hidden_states": signals, "output_logits": signals}
    for first in range(0, len(prompts), BATCH):
        batch = prompts[first : first + BATCH]
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=job.max_new_tokens, **options).sequences
        texts |= zip(batch, tokenizer.batch_decode(made, skip_special_tokens=True), strict=True)
    return [texts[prompt] for prompt in job.prompts]


def faster_whisper(job):
    """int8 and greedy, with no second try at a higher temperature."""
    from faster_whisper import WhisperModel

    files = {"tokenizer.json": (job.folder / "tokenizer.json").read_bytes()}
    files |= {path.name: path.read_bytes() for path in Path(job.converted).iterdir()}
    model = WhisperModel("ours", device="cpu", compute_type="int8", cpu_threads=os.cpu_count(), files=files)
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return ["".join(part.text for part in model.transcribe(one.audio, **options)[0]) for one in job.examples]


def pipeline(job, batch_size=1):
    """float32."""
    classify = transformers.pipeline("text-classification", job.folder.as_posix(), device="cpu", dtype=torch.float32)
    prompts = sorted(job.prompts, key=len)
    labels = dict(zip(prompts, classify(prompts, truncation=True, batch_size=batch_size), strict=True))
    return [labels[prompt]["label"] for prompt in job.prompts]
