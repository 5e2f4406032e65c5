"""All that `fit` decides. Nothing else can change a cascade's answers."""

from dataclasses import dataclass

from smallfirst.cascade.fit_summary import FitSummary
from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats
from smallfirst.data.template import Template
from smallfirst.task.task import Task


@dataclass(frozen=True, eq=False)
class FittedCascade:
    stages: tuple[Stage, ...]
    template: Template
    summary: FitSummary
    rows: Floats  # a sample of the inputs' hashes
    first_scores: Floats  # and a sorted one of the first scores that they got
    policy: Policy
    task: Task
    checksum: str | None = None  # of the file that it was read from
