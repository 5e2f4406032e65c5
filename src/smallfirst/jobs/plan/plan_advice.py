"""What a plan says of one task: its figures, its promise, and the next step."""

import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.core.formatting import percent
from smallfirst.jobs.plan.log_sorting import MIN_CALLS, UNSORTED, TaskUsage
from smallfirst.jobs.plan.plan_file import ConversationCosts, PlannedTask, TriedModel, task_folder
from smallfirst.jobs.plan.task_search import WORTH_A_TRIAL, TaskSearch
from smallfirst.models.engine_registry import public_name
from smallfirst.students.learnable_labels import OpenText
from smallfirst.task.answer_fields import rules_in_words

SHOWN_CHARACTERS = 300
FIRST_BUDGET = 5
MANY_CALLS = 8000  # beyond which a student gains little


@dataclass(frozen=True)
class Advice:
    task: str
    usage: TaskUsage
    search: TaskSearch | None
    fitted: FittedCascade | None
    out: Path
    command: str
    max_spend: float | None

    @property
    def _answer_type(self) -> str | None:
        if self.search and self.search.result:
            return self.search.result.cascade.fitted.task.answer_type.kind
        answer_type = self.search.rows.manifest.scoring.answer_type if self.search else None
        return answer_type.kind if answer_type else None

    @property
    def _verdict(self) -> str:
        if not self.search:
            return "unsorted" if self.task == UNSORTED else "unpriced"
        return self.search.result.cascade.verdict if self.search.result else "does-not-pay"

    def planned(self, spent: float) -> PlannedTask:
        usage, search, fitted = self.usage, self.search, self.fitted
        relative = search.relative_cost if search and fitted else 1.0
        conversations = None
        if search and (draws := int(search.rows.clusters.max()) + 1) < 0.9 * len(search.rows):
            cost = float(search.rows.cost[-1].sum()) / draws
            calls = len(search.rows) / draws
            conversations = ConversationCosts(
                conversations=round(usage.calls / calls), calls=calls, cost=cost, planned_cost=cost * relative
            )
        return PlannedTask(
            model=usage.model or None,
            instructions=textwrap.shorten(usage.instructions, SHOWN_CHARACTERS, placeholder=" …"),
            calls=usage.calls,
            unpriced_calls=usage.unpriced,
            cost=usage.cost,
            planned_cost=usage.cost * relative,
            answer_type=self._answer_type,
            verdict=self._verdict,
            stages=Cascade(fitted).to_dict()["stages"] if fitted else (),
            has_cascade=bool(fitted),
            promise=self._promise(),
            remarks=tuple(fitted.summary.remarks()) if fitted else (),
            next=self._next(),
            spent=spent,
            tried=tuple(
                TriedModel(model=public_name(one.name), quality=one.quality, cost=one.cost)
                for one in (search.screened if search else ())
            ),
            per_conversation=conversations,
        )

    def _promise(self) -> str | None:
        if not self.fitted:
            return None
        summary = self.fitted.summary
        expected, target = summary.expected, summary.target
        large = expected.large_model
        if expected.stages[0].model == large:
            return f"Every answer is one that {large} gave to the same request."
        sure = f"with {percent(target.confidence or 0)} confidence"
        ruled = f" Here {words}." if (words := rules_in_words(expected.field_rules)) else ""
        if (expected.metric or "").startswith("judge:") and expected.agreement_with:
            judge = public_name((expected.metric or "").removeprefix("judge:"))
            share = f"at least {percent(target.value)} of the answers"
            return f"The judge {judge} finds {share} no worse than those of {large}, {sure}.{ruled}"
        return f"It keeps {target.promise(large, expected.agreement_with, expected.metric)}, {sure}.{ruled}"

    def _next(self) -> str:
        search, fitted = self.search, self.fitted
        if self.task == UNSORTED:
            return f"These calls belong to no task of {MIN_CALLS} calls or more. A longer log may sort them."
        if not search:
            return (
                f'Give the prices of {self.usage.model} under [models."{self.usage.model}"] in a file, and add -c FILE.'
            )
        if fitted and fitted.summary.verdict == "single-model":
            return self._change_the_name(fitted)
        if search.stopped:
            return f"The budget ran out. Raise it: {self.command} --max-spend {2 * (self.max_spend or FIRST_BUDGET):g}"
        summary = search.result.cascade.fitted.summary if search.result else None
        blocked = (summary and summary.blocking_fields) or (
            search.hindrance if "--field" in str(search.hindrance) else None
        )
        if blocked:
            reason, _, flags = str(blocked).partition("fit again with ")
            return f"{reason}run: {self.command} {flags}"
        if self.max_spend is None and search.is_worth_trials:
            is_prose = self._answer_type == "text" and "--metric" not in shlex.split(self.command)
            why = "The answers are open text, where other wording counts only if a judge says so. " * is_prose
            return f"{why}Try cheaper models{' and a judge' * is_prose}: {self.command} --max-spend {FIRST_BUDGET}"
        if summary and summary.rows_needed:
            return f"Plan again with about {summary.rows_needed:,} calls of this task."
        if not fitted and search.hindrance and not isinstance(search.hindrance, OpenText):
            return str(search.hindrance).replace(
                "RECORDING", shlex.quote(str(task_folder(self.out, self.task, "recording")))
            )
        if (
            fitted
            and any(stage.student for stage in fitted.stages)
            and self.usage.calls < MANY_CALLS
            and search.relative_cost > WORTH_A_TRIAL
        ):
            command = f"smallfirst serve {shlex.quote(str(self.out))} --home home --auto"
            return f"Its student would gain from more calls, and learns them here: {command}"
        if fitted:
            return "Nothing else was found. Serve the plan."
        tried = "No model that was tried is good enough" if search.screened else "No cheaper model was found"
        if self.max_spend is None:
            return "There are too few calls to try cheaper models on. Plan again with a longer log."
        return f"{tried}. Name another: {self.command} --max-spend {self.max_spend:g} -m MODEL"

    def _change_the_name(self, fitted: FittedCascade) -> str:
        stage = fitted.stages[0]
        signature = stage.signature
        if not signature or not signature.server:
            return f"Run {stage.model} in place of {self.usage.model}, or serve the plan."
        settings = {"temperature": 0, **signature.extra}
        said = " and ".join(f"{name} {value}" for name, value in settings.items())
        name = (
            "Keep the model" if signature.model == self.usage.model else f"Change the model's name to {signature.model}"
        )
        return f"{name} in these calls, with {said}. No gateway is needed."
