"""A recording as aligned arrays, for the models that a command is about."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.decoding_settings import LABEL_TOKENS
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.formatting import count
from smallfirst.core.hashing import unit_interval
from smallfirst.core.messages import Json
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.recording import replay_columns
from smallfirst.recording.manifest import Manifest, RecordedModel
from smallfirst.recording.reader import RecordingReader, read_latest
from smallfirst.recording.unusable_rows import LeftOut, count_as_wrong, usable_rows
from smallfirst.stats.folds import joined
from smallfirst.task.answer_types import measure_name

COLUMNS = ["id", "key", "case", "input_hash", "split", "group", "time", "served_by", "random", "settings"]


@dataclass(frozen=True)
class Replay:
    """Rows that every model has answered. `quality`, `value` and `cost` are shaped [models, rows]."""

    manifest: Manifest
    models: list[RecordedModel]
    examples: pa.Table
    outputs: list[Outputs]
    quality: Floats
    value: Floats  # the metric on its own scale
    weight: Floats  # each row's in the mean of `value`: 1, or the reference's words for WER
    cost: Floats  # NaN where `unit` is None
    unit: CostUnit | None
    routing: Floats | None = None  # a proxy's scores and its seconds
    path: Path | None = None
    left_out: LeftOut = field(default_factory=LeftOut)  # of the whole recording
    keeps_conversations: bool = False  # with the last model, once they have reached it
    needs_last: bool = False  # since only the last model may give some answers

    def __len__(self) -> int:
        return int(self.examples.num_rows)

    @property
    def measure(self) -> str:
        return measure_name(self.manifest.scoring.metric, self.manifest.scoring.agreement_with)

    @property
    def weighted(self) -> bool:
        """Whether the metric is WER, whose mean over a corpus is weighted by length."""
        return (self.manifest.scoring.metric or "").partition(":")[0] == "wer"

    def totals(self, model: int) -> Floats:
        """What each row adds to the corpus's figure: its word errors for WER, and its quality otherwise."""
        return np.asarray(
            np.nan_to_num(self.value[model], nan=1) * self.weight if self.weighted else self.quality[model]
        )

    @cached_property
    def importance(self) -> Floats:
        """Each row's weight in the corpus's figure. Their mean is 1."""
        return np.asarray(self.weight / self.weight.mean()) if self.weighted else np.ones(len(self))

    def credit_for(self, quality: Floats, value: Floats) -> Floats:
        """Qualities whose mean is the corpus's figure. For WER that is 1 - WER, so insertions can make one negative."""
        return np.where(value > 1, 1 - value, quality) * self.importance if self.weighted else quality

    @cached_property
    def credit(self) -> Floats:
        return self.credit_for(self.quality, self.value)

    @property
    def measures_agreement_with_last(self) -> bool:
        return self.manifest.scoring.agreement_with == self.models[-1].name

    @cached_property
    def ties(self) -> Floats:
        return unit_interval(self.examples["input_hash"].to_pylist())

    @cached_property
    def clusters(self) -> Ints:
        """The independent draws: the user's groups, conversations, and all other rows singly."""
        named = _codes(self.examples["group"])
        return np.unique(np.where(named < 0, named.max() + 1 + np.arange(len(self)), named), return_inverse=True)[1]

    @cached_property
    def groups(self) -> Ints:
        """Rows that stay on one side of every cut: a user's group, and equal inputs."""
        inputs = _codes(self.examples["input_hash"])
        return inputs if self.examples["group"].null_count == len(self) else joined(inputs, self.clusters)

    @cached_property
    def settings(self) -> tuple[list[Json | None], Ints]:
        """The distinct decoding settings, with None for those that were not recorded, and which each row has."""
        encoded = self.examples["settings"].fill_null("null").combine_chunks().dictionary_encode()
        return [json.loads(text) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()

    @cached_property
    def asked_limits(self) -> Floats:
        """Each request's own limit on tokens, or infinity."""
        distinct, rows = self.settings
        limits = np.array([(settings or {}).get("max_tokens", np.inf) for settings in distinct], dtype=np.float64)[rows]
        last = self.outputs[-1]
        cut = last.equals("finish_reason", "length")
        if self.models[-1].signature or not np.isinf(limits).all() or cut.mean() <= 0.5:
            return limits
        # Imported outputs do not say their limit, but where most end at one length, that is it.
        lengths = np.fmax(last.numbers("output_tokens"), last.ragged("logprobs").lengths)[cut]
        return np.full(len(self), lengths[0]) if 0 < lengths.min() == lengths.max() <= LABEL_TOKENS else limits

    def limits(self, model: int) -> Floats:
        """The limit on tokens under which a model answered each row, or infinity."""
        signature = self.models[model].signature
        return np.minimum(self.asked_limits, (signature and signature.decoding.max_new_tokens) or np.inf)

    @cached_property
    def constraints(self) -> list[str | None] | None:
        """What each row's request allows of an answer. None where all allow any."""
        column = self.examples["constraint"].combine_chunks()
        distinct = [*column.dictionary.to_pylist(), None]
        return (
            None if column.null_count == len(self) else [distinct[at] for at in column.indices.fill_null(-1).to_numpy()]
        )

    @cached_property
    def times(self) -> Floats:
        """In seconds since 1970, and NaN where a row has none."""
        return np.asarray(self.examples["time"].cast(pa.int64()).to_numpy() / 1e6)

    @cached_property
    def whole_examples(self) -> list[Example]:
        """With their inputs and references, which are read only when something asks."""
        assert self.path
        return read_latest(self.path, lambda reader: reader.examples(self.examples["id"]))

    @cached_property
    def requests(self) -> list[Request]:
        return [example.bare() for example in self.whole_examples]

    @cached_property
    def random(self) -> Mask:
        """The rows that were drawn at random, before any decision."""
        return np.asarray(self.examples["random"].fill_null(True).to_numpy())

    def in_split(self, name: str) -> Mask:
        return np.asarray(pc.equal(self.examples["split"], name).fill_null(False).to_numpy())

    def train_and_test(self) -> tuple[Mask, Mask] | None:
        """None without a split. A row that shares its input or group with a test row does not learn."""
        test = self.in_split("test")
        if test.all():
            log.warning("Every row has the split 'test', so the split is ignored and the rows are cut as if unsplit.")
        if test.all() or not test.any():
            return None
        train = ~np.isin(self.groups, self.groups[test])
        if not train.any():
            raise SmallfirstError("Every train row shares its input or group with a test row. Mend the split column.")
        if leaking := int((~test & ~train).sum()):
            log.info(f"No rule learns from the {count(leaking, 'train row')} whose input or group is a test row's.")
        return train, test

    def start_cost(self, model: int) -> Floats:
        """The part of a model's cost that Post-Hoc-Embed-1+2 pays whether or not it defers."""
        outputs, prices = self.outputs[model], self.models[model].prices
        fields = {"seconds": "start_seconds"}

        def used(name: str) -> Floats:
            return np.nan_to_num(outputs.numbers(fields.get(name, name))) * (name != "output_tokens")

        return prices.of(used) if self.unit == "money" and prices else used("seconds")

    def with_routing(self, scores: Floats, seconds: Floats) -> "Replay":
        return replace(self, routing=np.stack([scores, seconds]))

    @property
    def proxy_score(self) -> Floats:
        assert self.routing is not None
        return np.asarray(self.routing[0])

    @property
    def proxy_seconds(self) -> Floats:
        assert self.routing is not None
        return np.asarray(self.routing[1])

    def with_column(self, name: str, values: Mask) -> "Replay":
        others = self.examples.drop_columns([name] if name in self.examples.column_names else [])
        return replace(self, examples=others.append_column(name, pa.array(values)))

    def of_models(self, models: list[int]) -> "Replay":
        return replace(
            self,
            models=[self.models[model] for model in models],
            outputs=[self.outputs[model] for model in models],
            quality=self.quality[models],
            value=self.value[models],
            cost=self.cost[models],
        )

    def take(self, rows: Mask) -> "Replay":
        if rows.all():
            return self
        return replace(
            self,
            examples=self.examples.filter(rows),
            outputs=[outputs.take(rows) for outputs in self.outputs],
            quality=self.quality.compress(rows, axis=1),
            value=self.value.compress(rows, axis=1),
            weight=self.weight[rows],
            cost=self.cost.compress(rows, axis=1),
            routing=None if self.routing is None else self.routing.compress(rows, axis=1),
        )


def _codes(column: pa.ChunkedArray) -> Ints:
    return np.asarray(column.combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy(), dtype=np.int64)


def load_replay(
    path: StrPath, names: Sequence[str] | None = None, unit: CostUnit | None = None, group: str | None = None
) -> Replay:
    """The named models, or all. Costs are in `unit` if given, and otherwise in money where every model has it."""
    return read_latest(path, lambda reader: _load(reader, names, unit, group))


def _load(reader: RecordingReader, names: Sequence[str] | None, unit: CostUnit | None, group: str | None) -> Replay:
    path = reader.path
    if names and len(set(names)) < len(names):
        raise SmallfirstError("A model is named twice. Name each once, cheapest first.")
    models = [reader.model(name) for name in names] if names else _scored_models(reader)
    examples = reader.table("examples", COLUMNS).append_column("constraint", replay_columns.constraints(reader))
    outputs = [reader.outputs(model, examples) for model in models]
    scored = [reader.qualities(model, examples) for model in models]
    quality, value = (np.stack([table[name].to_numpy() for table in scored]) for name in ("quality", "value"))
    count_as_wrong(quality, outputs, reader.manifest)
    usable, left_out = usable_rows(path, examples, outputs, quality)
    if group:
        examples = examples.set_column(COLUMNS.index("group"), "group", replay_columns.groups(reader, group))
    examples = examples.set_column(COLUMNS.index("group"), "group", replay_columns.with_conversations(reader, examples))
    weight = scored[-1]["weight"].fill_null(1).to_numpy()
    unknown = np.full_like(quality, np.nan)
    replay = Replay(reader.manifest, models, examples, outputs, quality, value, weight, unknown, None)
    replay = replace(replay, path=path, left_out=left_out).take(usable)
    cost, unit = replay_columns.costs(models, replay.outputs, unit)
    return replace(replay, cost=cost, unit=unit)


def _scored_models(reader: RecordingReader) -> list[RecordedModel]:
    scored = [model for model in reader.manifest.models if model.quality in reader.manifest.tables]
    if not scored:
        raise SmallfirstError(f"{reader.path} is unfinished: nothing in it is scored. Repeat the record command.")
    for model in reader.manifest.models:
        if model not in scored:
            log.warning(f"Leaving out {model.name}, which is unfinished. Repeat the record command to finish it.")
    return scored
