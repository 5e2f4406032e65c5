"""Deferral curves and their summaries."""

from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask

NO_GAP = 1e-12


def segments(scores: Floats) -> tuple[Ints, Ints]:
    """The rows from lowest score to highest, and where each run of equal scores starts."""
    order = np.argsort(scores, kind="stable")
    ranked = scores[order]
    return order, np.flatnonzero(np.r_[True, ranked[1:] != ranked[:-1]])


@dataclass(frozen=True)
class Curve:
    """A mean as the lowest scores are deferred first. Tied scores form one straight segment."""

    rates: Floats
    means: Floats

    @classmethod
    def of(cls, scores: Floats, kept: Floats, deferred: Floats) -> "Curve":
        """`kept` and `deferred` are what each row counts for on either side of the threshold."""
        order, starts = segments(scores)
        changes = np.add.reduceat((deferred - kept)[order], starts)
        return cls(np.r_[starts, len(scores)] / len(scores), kept.mean() + np.r_[0, changes.cumsum()] / len(scores))

    def at(self, rates: Floats) -> Floats:
        return np.asarray(np.interp(rates, self.rates, self.means))

    @property
    def area(self) -> float:
        return float(np.trapezoid(self.means, self.rates))

    @property
    def gap(self) -> float | None:
        gap = float(self.means[-1] - self.means[0])
        return gap if gap > NO_GAP else None

    @property
    def apgr(self) -> float | None:
        return self.gap and (self.area - float(self.means[0])) / self.gap

    def cpt(self, share: float) -> float | None:
        """The lowest deferral rate that recovers `share` of the gap."""
        if self.gap is None:
            return None
        wanted = self.means[0] + share * self.gap
        end = max(int(np.argmax(self.means >= wanted - NO_GAP)), 1)
        return float(np.interp(wanted, self.means[end - 1 : end + 1], self.rates[end - 1 : end + 1]))


def midranks(values: Floats) -> Floats:
    """Each value's rank as a share in (0, 1). Equal values get their mean rank."""
    order, starts = segments(values)
    sizes = np.diff(np.r_[starts, len(values)])
    ranks = np.empty(len(values))
    ranks[order] = np.repeat(starts + sizes / 2, sizes) / len(values)
    return ranks


def auroc(values: Floats, positive: Mask) -> float | None:
    """The chance that a positive row has a higher value than a negative one, with ties as a half."""
    if positive.all() or not positive.any():
        return None
    ranks = midranks(values)
    return float(0.5 + ranks[positive].mean() - ranks[~positive].mean())


def pearson(first: Floats, second: Floats) -> float | None:
    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    return float(np.corrcoef(first, second)[0, 1])


def spearman(first: Floats, second: Floats) -> float | None:
    return pearson(midranks(first), midranks(second)) if len(first) > 1 else None
