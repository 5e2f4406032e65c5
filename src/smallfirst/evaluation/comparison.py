"""What `compare` returns."""

from dataclasses import asdict, dataclass, field
from typing import Any

from smallfirst.core.arrays import Floats
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.money_formatting import format_cost
from smallfirst.core.prices import CostUnit
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.recording.replay import Replay
from smallfirst.task.answer_types import measure_in_words, measure_name


@dataclass(frozen=True)
class ModelResult:
    quality: float
    cost: float | None
    value: float | None  # the metric on its own scale


@dataclass(frozen=True)
class RuleResult:
    """Means over the runs. Intervals are 95% bootstrap intervals over the rows."""

    auc_df: float
    auc_df_interval: tuple[float, float]
    auc_df_deviation: float | None  # between runs, for a rule that learns
    over_random: float
    over_random_interval: tuple[float, float]
    apgr: float | None
    corpus_apgr: float | None  # in corpus WER, for the metric wer
    cpt50: float | None
    cpt80: float | None
    auroc: float | None
    missing_signals: int
    curve: list[float]  # quality at the deferral rates 0, 0.01, ... 1
    cost_curve: list[float] | None = None  # at the same rates, as a share of the large model's cost, with all signals

    def cost_to_keep(self, share: float) -> float | None:
        """The least cost at which this share of the large model's quality is kept, in hindsight."""
        pairs = zip(self.curve, self.cost_curve or (), strict=False)
        return min((cost for quality, cost in pairs if quality >= share * self.curve[-1] - 1e-9), default=None)


@dataclass(frozen=True)
class RuleRanking:
    """A rule's scores for the reported rows."""

    runs: list[Floats]
    learns: bool = False
    reads_next_model: bool = False
    seconds_before: float | None = None  # a proxy's, which decides before the small model runs
    signal_cost: float = 0.0  # the mean, for samples or verdicts


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """Print it for the table."""

    small: str
    large: str
    rows: int
    judged: str  # "on the test rows" or "out of fold"
    metric: str | None
    agreement_with: str | None
    cost_unit: CostUnit | None
    models: dict[str, ModelResult]
    rules: dict[str, RuleResult]
    left_out: dict[str, str]
    replay: Replay = field(compare=False)  # the reported rows of the two models
    rankings: dict[str, RuleRanking] = field(compare=False)

    @property
    def measure(self) -> str:
        return measure_name(self.metric, self.agreement_with)

    def to_dict(self) -> dict[str, Any]:
        """What `smallfirst compare --json` prints."""
        plain = {name: value for name, value in vars(self).items() if name not in ("replay", "rankings")}
        tables = {name: {key: asdict(result) for key, result in plain[name].items()} for name in ("models", "rules")}
        return plain | tables | {"measure": self.measure}

    def model_table(self) -> tuple[list[str], list[list[str]]]:
        scaled = any(
            abs((result.value or 0) - result.quality) > 1e-9 for result in self.models.values() if result.value
        )
        header = ["model", self.measure, *([self.metric or "metric"] if scaled else []), "cost"]
        return header, [
            [
                name,
                f"{result.quality:.3f}",
                *([shown(result.value, ".4g")] if scaled else []),
                "-" if result.cost is None or not self.cost_unit else format_cost(result.cost, self.cost_unit),
            ]
            for name, result in self.models.items()
        ]

    def rule_table(self) -> tuple[list[str], list[list[str]]]:
        """From the highest AUC-DF down."""
        header = ["rule", "AUC-DF", "95% interval", "over random", "APGR", "CPT50", "CPT80", "AUROC"]
        in_corpus = self.replay.weighted
        header += ["APGR in corpus WER"] if in_corpus else []
        floor = self.rules["random"].auc_df
        return header, [
            [
                name,
                f"{result.auc_df:.3f}"
                + (f" ±{result.auc_df_deviation:.3f}" if result.auc_df_deviation is not None else " " * 7),
                "{:.3f} to {:.3f}".format(*result.auc_df_interval),
                shown(result.over_random / floor if floor else None, "+.1%")
                + ("*" if result.over_random_interval[0] > 0 else " "),
                shown(result.apgr),
                shown(result.cpt50, ".0%"),
                shown(result.cpt80, ".0%"),
                shown(result.auroc),
                *([shown(result.corpus_apgr)] if in_corpus else []),
            ]
            for name, result in sorted(self.rules.items(), key=lambda item: -item[1].auc_df)
        ]

    def cost_table(self) -> tuple[list[str], list[list[str]]]:
        """Where signals are paid for, the deferral rate no longer tells the cost."""
        header = [f"share of the cost of {self.large} to keep", *(f"{share:.0%}" for share in KEPT)]
        costed = {name: result for name, result in self.rules.items() if result.cost_curve}
        return header, [
            [name, *(shown(result.cost_to_keep(share), ".0%") for share in KEPT)] for name, result in costed.items()
        ]

    def scope(self) -> str:
        measure = measure_in_words(self.metric, self.agreement_with)
        return f"{count(self.rows, 'row')}, {measure}, learned rules judged {self.judged}"

    def notes(self) -> list[str]:
        notes = []
        if self.rules["random"].apgr is None:
            notes.append(f"{self.large} is no better than {self.small} here, so there is no gap for APGR and CPT.")
        by_note: dict[str, list[str]] = {}
        for name, result in self.rules.items():
            if result.missing_signals:
                by_note.setdefault(
                    f"{count(result.missing_signals, 'output')} without a signal deferred first: {{}}.", []
                ).append(name)
        for name, reason in self.left_out.items():
            by_note.setdefault(f"Left out {{}}: {reason}.", []).append(name)
        return notes + [note.replace("{}", ", ".join(names), 1) for note, names in by_note.items()]

    def _caption(self) -> str:
        return self.scope()

    def _tables(self) -> Tables:
        rules = [
            {"rule": name}
            | {key: value for key, value in asdict(result).items() if not isinstance(value, list | tuple)}
            for name, result in self.rules.items()
        ]
        models = [{"model": name} | asdict(result) for name, result in self.models.items()]
        return {"rules": rules.copy, "models": models.copy}

    def __repr__(self) -> str:
        return "\n\n".join(
            [
                f"{self.small} > {self.large}\n{self.scope()}",
                table(*self.model_table()),
                table(*self.rule_table()),
                *(
                    [table(*self.cost_table())]
                    if any(ranking.signal_cost for ranking in self.rankings.values())
                    else []
                ),
                "\n".join([*LEGEND, *self.notes()]),
            ]
        )


KEPT = (0.9, 0.95, 0.99, 1.0)
LEGEND = (
    "AUC-DF is the mean over all deferral rates; ± is its deviation between runs, and * is clearly above random.",
    "APGR is the share of the gap between the models that it recovers; CPT50 the deferral rate that recovers half.",
)
