"""Times `record` beside bare CTranslate2 and beside transformers' `generate`, taking turns on the same inputs.

Each side loads its model and tokenises within its time. Run it on an idle machine.
"""

import os
import statistics
import tempfile

import ctranslate2
import torch
import transformers

import smallfirst as sf
from benchmarks.common import hardware, markdown, parser, timed
from smallfirst.data.examples import read_examples, sample
from smallfirst.data.task import preset
from smallfirst.data.template import Template
from smallfirst.engines.checkpoint import fetch
from smallfirst.engines.ct2_cache import converted
from smallfirst.metrics.registry import make_metric
from smallfirst.recording.replay import load_replay

MODEL = "google/flan-t5-base"
WORK = {"mnli": ("mnli.jsonl", 256), "wmt-fr-en": ("wmt14_fr_en.jsonl", 128)}


def ours(examples, task, checkpoint):
    rows = [{"prompt": example.prompt, "reference": example.references} for example in examples]
    with tempfile.TemporaryDirectory() as folder:
        sf.record(rows, [MODEL], folder, metric=task.metric, max_new_tokens=task.max_new_tokens, device="cpu")
        return load_replay(folder).outputs[0].values("text")


def bare_ctranslate2(examples, task, checkpoint):
    """int8, sorted batches of 32, all threads, no log-probs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    model = ctranslate2.Translator(str(converted(checkpoint, "int8")), intra_threads=os.cpu_count())
    inputs = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer([one.prompt for one in examples]).input_ids]
    results = model.translate_batch(inputs, max_batch_size=32, beam_size=1, max_decoding_length=task.max_new_tokens)
    ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def generate(examples, task, checkpoint):
    """float32, sorted batches of 32, no log-probs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    prompts = sorted((example.prompt for example in examples), key=lambda prompt: len(tokenizer(prompt).input_ids))
    texts = {}
    for first in range(0, len(prompts), 32):
        batch = prompts[first : first + 32]
        made = model.generate(**tokenizer(batch, padding=True, return_tensors="pt"), max_new_tokens=task.max_new_tokens)
        texts |= zip(batch, tokenizer.batch_decode(made, skip_special_tokens=True), strict=True)
    return [texts[example.prompt] for example in examples]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--repeats", type=int, default=3)
    given = arguments.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checkpoint = fetch(MODEL)
    sides = {"smallfirst record": ours, "bare CTranslate2": bare_ctranslate2, "generate": generate}
    rows = []
    for name, (file, size) in WORK.items():
        task = preset(name)
        examples = sample(read_examples(given.data / file, Template(text=task.template), task), size, 0)
        metric = make_metric(task.metric, task.fixed_labels)
        seconds, quality = {side: [] for side in sides}, {}
        for function in sides.values():  # converts, imports, and fills the disk cache
            function(examples[:1], task, checkpoint)
        for _ in range(given.repeats):
            for side, function in sides.items():
                elapsed, texts = timed(function, examples, task, checkpoint)
                seconds[side].append(elapsed)
                quality[side] = metric.quality(metric.score(texts, [one.references for one in examples])).mean()
        for side, times in seconds.items():
            ratios = sorted(theirs / own for theirs, own in zip(times, seconds["smallfirst record"], strict=True))
            ratio = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            median = f"{statistics.median(times):.1f}"
            rows.append(
                [f"{name}, {size} rows", side, median, f"{quality[side]:.3f}", "" if sides[side] is ours else ratio]
            )
    print(hardware(), markdown(["work", "run by", "seconds", "quality", "our speed over it"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
