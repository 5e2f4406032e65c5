"""A fitted cascade, ready to run."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from smallfirst.cascade import cascade_file
from smallfirst.cascade.answer_cache import CACHE
from smallfirst.cascade.fit_summary import UNLIKE
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.measurement import Measurement
from smallfirst.cascade.result import COLUMNS, Answer, Answers
from smallfirst.cascade.runtime import batch_answers
from smallfirst.cascade.runtime.model_loader import ModelLoader
from smallfirst.cascade.runtime.runner import Runner
from smallfirst.cascade.stage import Stage
from smallfirst.core import event_loop
from smallfirst.core.dataframes import is_frame, with_columns
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.core.temp_storage import chunks
from smallfirst.data.data_sources import Item, item_row, read_rows
from smallfirst.data.row_to_example import BadRow, example_or_error, to_example
from smallfirst.models.model_arguments import Models, allow

WINDOW = 1024  # inputs that pass through the stages together


class Cascade(Tabular):
    """Made by `fit` or `Cascade.load`. Call it on an input; print it for the summary.

    Models load on first use. Threads and tasks may share it, and then share its batches and connections.
    """

    def __init__(self, fitted: FittedCascade, loader: ModelLoader | None = None) -> None:
        self.fitted = fitted
        self.loader = loader or ModelLoader()
        self._warned = False  # of inputs that do not fit

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        config: StrPath | None = None,
        device: str | None = None,
        batch_size: int | None = None,
        rules: Collection[str] = (),
        models: Models = (),
    ) -> "Cascade":
        """Open a saved cascade. It never imports code unasked.

        Args:
            path: Its folder.
            config: A `models.toml`, with models' names, addresses and prices.
            device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
            batch_size: The most inputs in one batch.
            rules: Your own rules that it may import, as "package.module:Class".
            models: Your own functions or estimators that it may run, or their "python:" names.
        """
        allow(models)
        fitted = cascade_file.load(Path(path), [rules] if isinstance(rules, str) else rules)
        return cls(fitted, ModelLoader().changed(config, device, batch_size))

    def save(self, path: StrPath) -> None:
        """Write it to a folder. Others may be loading the one that it replaces."""
        cascade_file.save(self.fitted, Path(path))

    def __call__(self, input: Item) -> Answer:
        """Answer a text, a dict of the template's columns, or chat messages."""
        return _without_error(self.batch([input]))

    async def acall(self, input: Item) -> Answer:
        """`cascade(input)`, without holding up the event loop."""
        return _without_error(await self.abatch([input]))

    def batch(self, inputs: Iterable[Item]) -> Any:
        """Answer many inputs in order, which is much faster than one by one. One that a model refuses has `error`.

        It gives a list of answers. A frame gives that frame with the columns `answer`, `model`, `probability` and more.
        """
        if is_frame(inputs):
            return self._beside(inputs)
        return Answers(answer for window in self._windows(inputs) for answer in self.answer_requests(window))

    async def abatch(self, inputs: Iterable[Item]) -> Any:
        """`batch`, without holding up the event loop."""
        if is_frame(inputs):
            return await asyncio.to_thread(self._beside, inputs)
        answers = Answers()
        for window in self._windows(inputs):
            requests, runner = await asyncio.to_thread(self._prepared, window)
            answers += await event_loop.awaited(self._answer(runner, requests))
        return answers

    def _beside(self, frame: Any) -> Any:
        """A row that cannot be read, as where its text is missing, gets an error of its own."""
        template = self.fitted.template
        rows = enumerate(read_rows(frame, template.columns, template.text_column()), 1)
        cells = []
        for window in chunks((example_or_error(row, number, template) for number, row in rows), WINDOW):
            readable = [row for row in window if not isinstance(row, BadRow)]
            made = iter(self.answer_requests(readable) if readable else ())
            for row in window:
                answer = Answer("", "", False, None, 0.0, row.error) if isinstance(row, BadRow) else next(made)
                cells.append(answer.cells())
        return with_columns(frame, {name: [row[at] for row in cells] for at, name in enumerate(COLUMNS)})

    def answer_requests(self, requests: Sequence[Request]) -> list[Answer]:
        """For inputs that have been through the template."""
        requests, runner = self._prepared(requests)
        return event_loop.wait_for(self._answer(runner, requests))

    async def _answer(self, runner: Runner, requests: Sequence[Request]) -> list[Answer]:
        return await (batch_answers.answers_by_segment if self.fitted.template.segment else batch_answers.answers)(
            runner, requests
        )

    def _windows(self, inputs: Iterable[Item]) -> Iterator[list[Request]]:
        template = self.fitted.template
        column = template.text_column()
        rows = (item_row(f"input {number}", item, column) for number, item in enumerate(inputs, 1))
        return chunks((to_example(row, row.where, template, as_given=True) for row in rows), WINDOW)

    def _prepared(self, requests: Sequence[Request]) -> tuple[list[Request], Runner]:
        """All that reads files, and so stays off the shared loop."""
        form = self.fitted.task.form
        asked = list(map(form.applied, requests) if form.chat or form.settings else requests)
        for request in asked:
            _ = request.input_hash
        runner = self.loader.runner(self.fitted, asked)
        if not self._warned and not runner.task.caution and "unlike" in map(runner.misfit, asked[:64], asked):
            self._warned = True
            log.warning(f"Some inputs {UNLIKE}, so {runner.large} answers them. If the prompt was edited, fit again.")
        return asked, runner

    @property
    def verdict(self) -> str:
        """One of cascade, single-model, does-not-pay, too-few-rows, needs-review and out-of-reach."""
        return self.fitted.summary.verdict

    @property
    def expected(self) -> Measurement:
        """`quality`, `cost` and `deferral_rate` on the rows that tested the cascade."""
        return self.fitted.summary.expected

    def to_dict(self) -> dict[str, Any]:
        """What `smallfirst fit --json` prints."""
        internal = {"large_signature", "large_prices", "spared_cost", "labels"}
        stages = [stage.to_dict() for stage in self.fitted.stages]
        if self.fitted.policy.caches:
            stages.insert(-1, Stage(CACHE).to_dict())
        task = self.fitted.task
        of_task = {"answer_type": task.answer_type.kind, "draw": task.draw, "settings": list(task.settings)}
        of_task["fields"] = self.expected.model_dump(mode="json")["fields"]
        return {"stages": stages, **self.fitted.summary.model_dump(mode="json", exclude=internal), **of_task}

    def _caption(self) -> str:
        return self.fitted.task.caution or self.fitted.summary.headline()

    def _tables(self) -> Tables:
        shares = (share.model_dump() for share in self.expected.stages)
        rules = (
            {"rule": stage.rule_in_words, "threshold": stage.to_dict()["threshold"]} for stage in self.fitted.stages
        )
        stages = [share | rule for share, rule in zip(shares, rules, strict=True)]
        return {"stages": stages.copy} | self.expected.tables()

    def __str__(self) -> str:
        return self.fitted.task.caution or self.fitted.summary.text(self.fitted.stages)

    def __repr__(self) -> str:
        return f"Cascade({' > '.join(stage.model for stage in self.fitted.stages)}, verdict={self.verdict!r})"


def _without_error(answers: list[Answer]) -> Answer:
    [answer] = answers
    if answer.error:
        raise SmallfirstError(answer.error)
    return answer
