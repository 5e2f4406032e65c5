"""All that `fit` decides. Nothing else can change a cascade's answers."""

from dataclasses import dataclass, field

from smallfirst.cascade.form import RequestForm
from smallfirst.cascade.policy import Policy
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.summary import Summary
from smallfirst.core.arrays import Floats
from smallfirst.data.template import Template


@dataclass(frozen=True, eq=False)
class Fitted:
    stages: tuple[Stage, ...]
    template: Template
    summary: Summary
    rows: Floats  # a sample of the inputs' hashes
    first_scores: Floats  # and a sorted one of the first scores that they got
    policy: Policy = field(default_factory=Policy)
    form: RequestForm = field(default_factory=RequestForm)
