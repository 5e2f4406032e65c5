"""The paper's teachers: T5, fine-tuned on TED talks."""

import random
from pathlib import Path

import torch
import transformers

from tests.support.helpers import read_lines

SMALL, BASE = "google-t5/t5-small", "google-t5/t5-base"
PREFIX = "translate English to German: "
SHARES = {"teachers": 0.35, "train": 0.45, "test": 0.2}  # of the talks
BATCH = 16
LEARNING_RATE = 3e-4


def talks(data):
    """The sentences of each part. No talk is in two, so no teacher is scored on a sentence that it has learned."""
    rows = [
        {
            "id": number,
            "talk": row["talk"],
            **{side: " ".join(text.split()) for side, text in row["translation"].items()},
        }
        for number, row in enumerate(read_lines(data / "iwslt17_en_de.jsonl"))
    ]
    names = sorted({row["talk"] for row in rows})
    random.Random(0).shuffle(names)
    parts, first = {}, 0.0
    for part, share in SHARES.items():
        chosen = set(names[round(first * len(names)) : round((first + share) * len(names))])
        parts[part] = [row for row in rows if row["talk"] in chosen]
        first += share
    return parts


def batches(rows, order):
    """Sentences of like length go together, which spares most of the padding."""
    rows = sorted(rows, key=lambda row: len(row["de"]) * order.uniform(0.85, 1.15))
    cut = [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)]
    return order.sample(cut, len(cut))


def teacher(rows, seed, epochs, folder, pretrained=SMALL):
    """The folder of the fine-tuned model, which is trained unless it is there."""
    if folder.exists():
        return str(folder)
    torch.manual_seed(seed)
    order = random.Random(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(pretrained).train()
    steps = [batch for _ in range(epochs) for batch in batches(rows, order)]
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, len(steps) // 20, len(steps))
    for step, batch in enumerate(steps):
        sources, targets = [PREFIX + row["en"] for row in batch], [row["de"] for row in batch]
        inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
        loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if step % 20 == 0:
            print(f"Teacher {seed}, step {step} of {len(steps)}: loss {loss.item():.3f}", flush=True)
    partial = Path(f"{folder}.partial")
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    return str(partial.rename(folder))
