"""A proxy as a rule for `compare`: it picks the model before any decoding."""

import numpy as np

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log
from smallfirst.evaluation.compare import Router
from smallfirst.evaluation.comparison import Ranking
from smallfirst.proxies.predictor import Predictor
from smallfirst.proxies.targets import TARGETS
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import Replay

FOR_ROUTING = ("gain", "quality", "errors", "wer")


def route(proxy: Predictor, path: StrPath, replay: Replay) -> Router:
    """Every rule is then judged on the rows that the proxy never learned from, and may learn from the others."""
    unseen = proxy.unseen(replay)
    split = replay.train_and_test()
    split = (split[0], split[1] & unseen) if split else None if unseen.all() else (~unseen, unseen)
    rows = split[1] if split else unseen
    if not rows.any():
        raise SmallfirstError(f"The proxy learned from every row that {path} would judge it on. Give other rows.")
    if replay.models[0].name not in proxy.saved.models:
        log.warning(f"The proxy imitates {next(iter(proxy.saved.models))}, and not {replay.models[0].name}.")
    name = proxy.preferred(FOR_ROUTING)
    found = proxy.predict(Reader(path).examples(replay.examples["id"].filter(rows)))
    scores = np.nan_to_num(TARGETS[name].good * found.values[name], nan=-np.inf)
    return Router(split, Ranking([scores], seconds_before=found.seconds / len(scores)))
