"""Each label's rows in a finished table, and an estimate of its recall."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from smallfirst.core.messages import Json
from smallfirst.labelling.procedure import Procedure
from smallfirst.metrics.labels import MAX_LABELS, ROWS_PER_LABEL


def label_figures(
    answers: Sequence[str | None], chances: Sequence[float | None], procedure: Procedure
) -> dict[str, Json]:
    """The commonest first, and none for open text. A guess has a chance, and the large model's own answer has none.

    The guesses' expected errors are shared among the other labels as the known errors of such guesses were.
    """
    spellings = Counter(filter(None, answers))
    keys = {answer: procedure.answer_type.key(answer) for answer in spellings}
    names: dict[str, str] = {}
    rows = Counter[str]()
    for answer, times in spellings.most_common():
        names.setdefault(keys[answer], answer)
        rows[keys[answer]] += times
    if len(rows) > min(MAX_LABELS, rows.total() / ROWS_PER_LABEL):
        return {}
    wrong = defaultdict[str, float](float)
    for given, chance in zip(answers, chances, strict=True):
        if given and chance is not None:
            wrong[keys[given]] += min(procedure.surprise * (1 - chance), 1)
    confused = Counter(procedure.trials)
    missed = defaultdict[str, float](float)
    for guess, errors in wrong.items():
        weights = {key: confused[guess, key] + times / rows.total() for key, times in rows.items() if key != guess}
        total = sum(weights.values())
        for key, weight in weights.items():
            missed[key] += errors * weight / total
    found = {key: times - wrong[key] for key, times in rows.items()}
    return {
        names[key]: {"rows": times, "recall": round(found[key] / (found[key] + missed[key] or 1), 3)}
        for key, times in rows.most_common()
    }
