"""A proxy as a rule for `compare`: it picks the model before any decoding."""

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.engines.base import Hardware
from smallfirst.evaluation.compare import Routed
from smallfirst.evaluation.comparison import Ranking
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import Replay
from smallfirst.rules.router import Router


def route(router: Router, path: StrPath, replay: Replay) -> Routed:
    """Every rule is then judged on the rows that the proxy never learned from, and may learn from the others."""
    unseen = ~router.learned(replay)
    split = replay.train_and_test()
    split = (split[0], split[1] & unseen) if split else None if unseen.all() else (~unseen, unseen)
    rows = split[1] if split else unseen
    if not rows.any():
        raise SmallfirstError(f"The proxy learned from every row that {path} would judge it on. Give other rows.")
    judged = router.on(Reader(path), replay.take(rows), Hardware())
    return Routed(split, Ranking([judged.proxy_score], seconds_before=float(judged.proxy_seconds.mean())))
