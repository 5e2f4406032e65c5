"""From a recording to a proxy."""

from collections.abc import Sequence

import numpy as np
import torch

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.formatting import count
from smallfirst.core.progress import log, progress
from smallfirst.core.saved_state import Arrays
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.models.checkpoints import Checkpoint, fetch
from smallfirst.models.engine import Hardware
from smallfirst.proxies import proxy_targets
from smallfirst.proxies.layer_tuning import Tuner
from smallfirst.proxies.predictor import WINDOW, Predictor
from smallfirst.proxies.proxy_file import TUNED, SavedHead, SavedProxy
from smallfirst.proxies.proxy_options import ProxyOptions
from smallfirst.proxies.proxy_training import Heads, ProxyRows, train_heads, train_tuned
from smallfirst.proxies.state_cache import StateCache, state_cache
from smallfirst.proxies.state_encoders import StateEncoder, has_encoder, load_encoder
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.stats.deferral_curves import pearson, spearman
from smallfirst.stats.folds import portion

SMALL_ENCODERS = {"text": "sentence-transformers/all-MiniLM-L6-v2", "audio": "openai/whisper-tiny"}
HELD_OUT_SHARE = 0.2


def fit_proxy(
    path: StrPath, models: Sequence[str], settings: ProxyOptions, hardware: Hardware, group: str | None
) -> Predictor:
    if len(models) not in (1, 2):
        raise SmallfirstError("Name the model to imitate with -m, or two for the target gain: -m SMALL -m LARGE.")
    reader = RecordingReader(path)
    replay = scored_replay(path, models, group=group)
    recorded = proxy_targets.recorded(reader, replay) | {proxy_targets.NOVELTY: np.zeros(len(replay))}
    values = {name: proxy_targets.require(recorded, name, path) for name in settings.targets}
    held = portion(replay.groups, HELD_OUT_SHARE, settings.seed)
    learns, held = replay.train_and_test() or (~held, held)
    learning = ProxyRows(
        {name: column[learns] for name, column in values.items()},
        replay.groups[learns],
        [column[learns] for column in proxy_targets.hints(replay, values)],
    )
    checkpoint = _checkpoint(reader, replay, settings.encoder)
    template = reader.manifest.template
    encoder = load_encoder(
        checkpoint,
        "float32" if settings.tune_layers else settings.precision,  # 16 bits would round the small steps away
        hardware,
        template.with_shots(""),
        layers=settings.layers,
        trainable=bool(settings.tune_layers),
    )
    examples = reader.examples(replay.examples["id"].filter(learns))
    with state_cache(len(examples), settings.pooling == "mean") as cache:
        heads, tuned = _learn(encoder, examples, cache, learning, settings)
    readable = cache.lengths > 0
    saved = SavedProxy.model_validate(
        {
            "models": {model.name: model.signature for model in replay.models},
            "template": template,
            "encoder": checkpoint.model,
            "revision": checkpoint.revision,
            "layers": settings.layers,
            "tuned_layers": settings.tune_layers if tuned else 0,
            "precision": settings.precision,
            "width": cache.width,
            "pooling": settings.pooling,
            "activation": settings.activation,
            "targets": {name: _described(name, heads, replay, settings) for name in heads},
            "learning_rows": int(readable.sum()),
            "held_out_rows": 0,
        }
    )
    arrays = _arrays(heads, replay.ties[learns], readable) | {TUNED + name: array for name, array in tuned.items()}
    predictor = Predictor(saved, arrays, hardware)
    if not settings.tune_layers:
        predictor.encoder = encoder
    held_examples = reader.examples(replay.examples["id"].filter(held))
    predictor.saved = _judged(predictor, held_examples, {name: column[held] for name, column in values.items()})
    return predictor


def _checkpoint(reader: RecordingReader, replay: Replay, name: str | None) -> Checkpoint:
    stored = reader.table("examples", ["prompt", "messages", "audio"])
    if all(column.null_count == len(column) for column in stored.columns):
        raise SmallfirstError(
            f"{reader.path} has no inputs, and a proxy reads nothing else. Import it with its prompts."
        )
    if name:
        return fetch(name)
    signature = replay.models[0].signature
    if signature and signature.engine in ("ct2", "transformers"):
        imitated = fetch(signature.model, signature.revision)
        if has_encoder(imitated):
            return imitated
    return fetch(SMALL_ENCODERS["text" if stored["audio"].null_count else "audio"])


def _learn(
    encoder: StateEncoder, examples: Sequence[Example], cache: StateCache, learning: ProxyRows, settings: ProxyOptions
) -> tuple[Heads, Arrays]:
    if not settings.tune_layers:
        _encode(encoder, examples, cache, None)
        return train_heads(cache, learning, settings), {}
    learning.validation(np.ones(len(examples), dtype=bool), settings.seed)  # refuses too few rows before the long work
    with state_cache(len(examples), pooled=False) as entering:
        tuner = Tuner(encoder, settings.tune_layers, entering)
        _encode(encoder, examples, cache, tuner)
        return train_tuned(tuner, cache, learning, settings)


def _encode(encoder: StateEncoder, examples: Sequence[Example], cache: StateCache, tuner: Tuner | None) -> None:
    errors = []
    with progress("Encoding", len(examples)) as advance:
        for first in range(0, len(examples), WINDOW):
            for position, windows in encoder.windows(examples[first : first + WINDOW]):
                row = first + position
                if isinstance(windows, str):
                    errors.append(f"example {examples[row].id}: {windows}")
                else:
                    cache.put(row, tuner.keep(row, windows) if tuner else torch.cat(windows))
                advance(1)
    if errors and len(errors) == len(examples):
        raise SmallfirstError(f"The encoder can read no example. The first is {errors[0]} Name another with --encoder.")
    _warn_of(errors, "example")


def _warn_of(errors: Sequence[str], noun: str) -> None:
    if errors:
        log.warning(f"Leaving out {count(len(errors), noun)} that the encoder cannot read. The first is {errors[0]}")


def _described(target: str, heads: Heads, replay: Replay, settings: ProxyOptions) -> SavedHead:
    forcing = replay.models[0].forcing
    along = (forcing.along if forcing else "output") if target in proxy_targets.UNCERTAINTIES else None
    if along == "output":
        log.info(f"The recording is not teacher-forced, so {target} is that of the decoded output.")
    loss = proxy_targets.TARGETS[target].loss and settings.recipe(target).loss
    return SavedHead(loss=loss, along=along, validation=heads[target].validation)


def _arrays(heads: Heads, ties: Floats, readable: Mask) -> Arrays:
    learned = np.unique(ties[readable])
    arrays: Arrays = {"learned_rows": learned}
    for target, trained in heads.items():
        kind = proxy_targets.TARGETS[target]
        known = ~np.isnan(trained.left_out)
        left_out = np.full(len(learned), np.nan, dtype=np.float32)
        left_out[np.searchsorted(learned, ties[known])] = trained.left_out[known].clip(kind.low, kind.high)
        state = {key: tensor.numpy() for key, tensor in trained.head.state_dict().items()}
        state |= {"slopes": trained.slopes, "offset": np.array([trained.offset]), "left_out": left_out}
        arrays |= {f"{target}.{key}": array for key, array in state.items()}
    return arrays


def _judged(predictor: Predictor, examples: Sequence[Example], values: proxy_targets.Values) -> SavedProxy:
    """The held-out rows go through the proxy as it will be saved, so the figures are those of what users run."""
    with progress("Scoring the held-out rows", len(examples), quiet=True) as advance:
        predictions = predictor.predict(examples, advance=advance)
    _warn_of([f"example {examples[at].id}: {error}" for at, error in predictions.errors.items()], "held-out example")
    heads = {
        target: head.model_copy(update=correlations(predictions.values[target], values[target]))
        for target, head in predictor.saved.targets.items()
    }
    judged = len(examples) - len(predictions.errors)
    return predictor.saved.model_copy(update={"targets": heads, "held_out_rows": judged})


def correlations(predicted: Floats, wanted: Floats) -> dict[str, float | None]:
    known = ~np.isnan(predicted) & ~np.isnan(wanted)
    return {"spearman": spearman(predicted[known], wanted[known]), "pearson": pearson(predicted[known], wanted[known])}
