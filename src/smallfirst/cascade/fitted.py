"""All that `fit` decides. Nothing else can change a cascade's answers."""

from dataclasses import dataclass

from smallfirst.cascade.policy import Policy
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.summary import Summary
from smallfirst.core.arrays import Floats
from smallfirst.data.template import Template
from smallfirst.task.task import Task


@dataclass(frozen=True, eq=False)
class Fitted:
    stages: tuple[Stage, ...]
    template: Template
    summary: Summary
    rows: Floats  # a sample of the inputs' hashes
    first_scores: Floats  # and a sorted one of the first scores that they got
    policy: Policy
    task: Task
    checksum: str | None = None  # of the file that it was read from
