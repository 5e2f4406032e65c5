"""From a recording to a proxy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log, progress
from smallfirst.core.state import Arrays
from smallfirst.core.text import count
from smallfirst.engines.base import Hardware
from smallfirst.engines.checkpoint import Checkpoint, fetch
from smallfirst.engines.transformers.weights import PRECISIONS
from smallfirst.proxies import targets
from smallfirst.proxies.cache import StateCache, state_cache
from smallfirst.proxies.encoders import Encoder, has_encoder, load_encoder
from smallfirst.proxies.head import ACTIVATIONS, POOLINGS
from smallfirst.proxies.losses import LOSSES
from smallfirst.proxies.novelty import Novelty
from smallfirst.proxies.predictor import WINDOW, Predictor
from smallfirst.proxies.saved import Saved, SavedHead
from smallfirst.proxies.training import Recipe, Trained, train
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import Replay, load_replay
from smallfirst.stats.curves import pearson, spearman
from smallfirst.stats.folds import portion

SMALL_ENCODERS = {"text": "sentence-transformers/all-MiniLM-L6-v2", "audio": "openai/whisper-tiny"}
HELD_OUT_SHARE = 0.2
MIN_ROWS = 20
MIN_GROUPS = 5


@dataclass(frozen=True)
class Settings:
    targets: Sequence[str]
    encoder: str | None
    pooling: str
    activation: str
    loss: str | None
    precision: str
    seed: int

    def check(self) -> None:
        if not self.targets:
            raise SmallfirstError(f"Name what to predict with --target: {', '.join(targets.TARGETS)}.")
        for name in self.targets:
            targets.kind(name)
        for name, known in {
            "pooling": POOLINGS,
            "activation": ACTIVATIONS,
            "loss": LOSSES,
            "precision": PRECISIONS,
        }.items():
            if getattr(self, name) not in (None, *known):
                raise unknown(name, getattr(self, name), known)


def fit_proxy(
    path: StrPath, models: Sequence[str], settings: Settings, hardware: Hardware, group: str | None
) -> Predictor:
    settings.check()
    if len(models) not in (1, 2):
        raise SmallfirstError("Name the model to imitate with -m, or two for the target gain: -m SMALL -m LARGE.")
    reader, replay = Reader(path), load_replay(path, models, group=group)
    recorded = targets.recorded(reader, replay) | {targets.NOVELTY: np.zeros(len(replay))}
    values = {name: targets.require(recorded, name, path) for name in settings.targets}
    held = portion(replay.groups, HELD_OUT_SHARE, settings.seed)
    learning, held = replay.train_and_test() or (~held, held)
    checkpoint = _checkpoint(reader, replay, settings.encoder)
    template = reader.manifest.template
    with state_cache(len(replay), settings.pooling == "mean") as cache:
        _encode(load_encoder(checkpoint, settings.precision, hardware, template.with_shots("")), reader, replay, cache)
        return fit_heads(cache, replay, values, (learning, held), settings, checkpoint, hardware)


def _checkpoint(reader: Reader, replay: Replay, name: str | None) -> Checkpoint:
    stored = reader.table("examples", ["prompt", "messages", "audio"])
    if all(column.null_count == len(column) for column in stored.columns):
        raise SmallfirstError(
            f"{reader.path} has no inputs, and a proxy reads nothing else. Import it with its prompts."
        )
    if name:
        return fetch(name)
    signature = replay.models[0].signature
    if (
        signature
        and signature.engine in ("ct2", "transformers")
        and has_encoder(own := fetch(signature.model, signature.revision))
    ):
        return own
    return fetch(SMALL_ENCODERS["text" if stored["audio"].null_count else "audio"])


def _encode(encoder: Encoder, reader: Reader, replay: Replay, cache: StateCache) -> None:
    examples, errors = reader.examples(replay.examples["id"]), []
    with progress("Encoding", len(examples)) as advance:
        for first in range(0, len(examples), WINDOW):
            for position, states in encoder.encode(examples[first : first + WINDOW]):
                if isinstance(states, str):
                    errors.append(f"example {examples[first + position].id}: {states}")
                else:
                    cache.put(first + position, states)
                advance(1)
    if len(errors) == len(examples):
        raise SmallfirstError(f"The encoder can read no example. The first is {errors[0]} Name another with --encoder.")
    if errors:
        log.warning(
            f"Leaving out {count(len(errors), 'example')} that the encoder cannot read. The first is {errors[0]}"
        )


def fit_heads(
    cache: StateCache,
    replay: Replay,
    values: targets.Values,
    split: tuple[Mask, Mask],
    settings: Settings,
    checkpoint: Checkpoint,
    hardware: Hardware,
) -> Predictor:
    learning, held = (rows & (cache.lengths > 0) for rows in split)
    arrays: Arrays = {"learned_rows": np.unique(replay.ties[learning])}
    heads: dict[Any, SavedHead] = {}
    forcing = replay.models[0].forcing
    for name, wanted in values.items():
        rows = np.flatnonzero(learning & ~np.isnan(wanted))
        if len(rows) < MIN_ROWS or len(np.unique(replay.groups[rows])) < MIN_GROUPS:
            raise SmallfirstError(
                f"A proxy needs {MIN_ROWS} rows in {MIN_GROUPS} groups to learn {name} from, apart from the held-out "
                f"ones, and there are {count(len(rows), 'row')}. Record more."
            )
        along = (forcing.along if forcing else "output") if name in targets.UNCERTAINTIES else None
        if along == "output":
            log.info(f"The recording is not teacher-forced, so {name} is that of the decoded output.")
        recipe = Recipe(
            settings.pooling, settings.activation, settings.loss or targets.TARGETS[name].loss, settings.seed
        )
        if name == targets.NOVELTY:
            trained = Trained(Novelty.fit(cache, rows), np.ones(1), 0.0, np.full(len(rows), np.nan), None)
        else:
            trained = train(cache, rows, wanted[rows], replay.groups[rows], recipe)
        state = {key: tensor.numpy() for key, tensor in trained.head.state_dict().items()}
        kind, left_out = targets.TARGETS[name], np.full(len(arrays["learned_rows"]), np.nan, dtype=np.float32)
        left_out[np.searchsorted(arrays["learned_rows"], replay.ties[rows])] = trained.left_out.clip(
            kind.low, kind.high
        )
        state |= {"slopes": trained.slopes, "offset": np.array([trained.offset]), "left_out": left_out}
        arrays |= {f"{name}.{key}": array for key, array in state.items()}
        heads[name] = SavedHead(
            loss=targets.TARGETS[name].loss and recipe.loss, along=along, validation=trained.validation
        )
    saved = Saved.model_validate(
        {name: getattr(settings, name) for name in ("precision", "pooling", "activation")}
        | {"models": {model.name: model.signature for model in replay.models}, "template": replay.manifest.template}
        | {"encoder": checkpoint.model, "revision": checkpoint.revision, "width": cache.width, "targets": heads}
        | {"learning_rows": int(learning.sum()), "held_out_rows": int(held.sum())}
    )
    predictor = Predictor(saved, arrays, hardware)
    rows = np.flatnonzero(held)
    batches = [predictor.from_states(cache.batch(rows[first : first + 64])) for first in range(0, len(rows), 64)]
    for name, wanted in values.items():
        predicted = np.concatenate([np.zeros(0), *(batch[name] for batch in batches)])
        heads[name] = heads[name].model_copy(update=correlations(predicted, wanted[rows]))
    predictor.saved = saved.model_copy(update={"targets": heads})
    return predictor


def correlations(predicted: Floats, wanted: Floats) -> dict[str, float | None]:
    known = ~np.isnan(predicted) & ~np.isnan(wanted)
    return {"spearman": spearman(predicted[known], wanted[known]), "pearson": pearson(predicted[known], wanted[known])}
