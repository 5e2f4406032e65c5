"""The demo's support messages."""

import csv
import io
import random
import tomllib
from importlib import resources

SECOND_TOPIC = 0.05  # of the messages, which have no one right answer


def messages(number: int) -> list[str]:
    """Distinct, and the same ones every time."""
    phrases = tomllib.loads((resources.files("smallfirst.data") / "demo.toml").read_text(encoding="utf-8"))
    requests = [request for topic in phrases["topics"].values() for request in topic]
    draw = random.Random(0).random  # the one method whose numbers Python keeps from version to version

    def one_of(options: list[str]) -> str:
        return options[int(draw() * len(options))]

    made: dict[str, None] = {}
    while len(made) < number:
        second = one_of(requests) if draw() < SECOND_TOPIC else ""
        parts = (one_of(phrases["openings"]), one_of(requests), second, one_of(phrases["closings"]))
        words = {name: one_of(options) for name, options in phrases["words"].items()}
        made[" ".join(filter(None, parts)).format(number=int(10_000 + 90_000 * draw()), **words)] = None
    return list(made)


def as_csv(columns: list[str], rows: list[list[str]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows([columns, *rows])
    return text.getvalue().encode()
