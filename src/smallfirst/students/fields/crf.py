"""A linear-chain conditional random field, on padded batches. Scores are shaped [steps, rows, tags]."""

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask

IMPOSSIBLE = -1e4
TINY = 1e-30


def _potentials(scores: Floats) -> Floats:
    return np.asarray(np.exp(scores - scores.max(axis=2, keepdims=True)))


def marginals(scores: Floats, transitions: Floats, real: Mask) -> tuple[Floats, Floats]:
    """Each tag's probability at each step, and the expected number of each transition. `real` is not padding."""
    potentials, moves = _potentials(scores), np.exp(transitions)
    forward, backward = np.empty_like(potentials), np.ones_like(potentials)
    for step in range(len(scores)):
        reached = potentials[step] * (forward[step - 1] @ moves) if step else potentials[0].copy()
        total = reached.sum(axis=1, keepdims=True) + TINY
        forward[step] = reached / total
        potentials[step] /= total
    for step in range(len(scores) - 1, 0, -1):
        potentials[step] *= backward[step]
        np.copyto(backward[step - 1], potentials[step] @ moves.T, where=real[step][:, None])
    onward = real[1:]
    return forward * backward, moves * (forward[:-1][onward].T @ potentials[1:][onward])


def best_tags(scores: Floats, transitions: Floats, real: Mask) -> Ints:
    """The likeliest sequences, by Viterbi's algorithm. Shaped [steps, rows]."""
    steps, rows, tags = scores.shape
    best = scores[0]
    came_from = np.tile(np.arange(tags), (steps, rows, 1))
    into = transitions.T.copy()
    for step in range(1, steps):
        ways = best[:, None, :] + into
        chosen = ways.argmax(axis=2)
        reached = np.take_along_axis(ways, chosen[:, :, None], axis=2)[:, :, 0] + scores[step]
        best = np.where(real[step][:, None], reached, best)
        came_from[step, real[step]] = chosen[real[step]]
    path = np.empty((steps, rows), dtype=np.int64)
    path[-1] = best.argmax(axis=1)
    for step in range(steps - 1, 0, -1):
        path[step - 1] = came_from[step, np.arange(rows), path[step]]
    return path
