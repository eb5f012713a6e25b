"""What every stage is asked for, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pymc_laplace.inference.diagnostics.weights import Evidence

#: Told the present stage of a fit and the share of it that is done.
type Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Request:
    """What to draw."""

    count: int
    rng: np.random.Generator
    approximation: Literal["auto", "normal", "student_t"] = "auto"
    nu: float = 5
    #: The coordinates before this one are not wanted, and are never all held.
    first: int = 0
    target_accept: float | None = None
    progress: Progress = lambda stage, share: None


class Sample(NamedTuple):
    """Equally weighted draws, one per column, and how they were made."""

    points: np.ndarray
    method: str
    #: Effective sample size of the worst quantity.
    ess: float
    evidence: Evidence | None = None
    pareto_k: float = np.nan
    r_hat: float = np.nan
    #: A value for each draw, under ArviZ's names.
    stats: dict[str, np.ndarray] = {}  # noqa: RUF012 - never changed

    def take(self, chosen: np.ndarray) -> "Sample":
        """Return some of the draws."""
        stats = {name: values[chosen] for name, values in self.stats.items()}
        return self._replace(points=self.points[:, chosen], stats=stats)


def chain_sample(
    draws: dict[str, np.ndarray], method: str, shares: np.ndarray, r_hat: float, count: int
) -> Sample:
    """Lay (..., time, chain) arrays out chain after chain, where ArviZ sees autocorrelation."""
    stats = {
        k: a.swapaxes(-1, -2).reshape(*a.shape[:-2], -1)[..., :count] for k, a in draws.items()
    }
    return Sample(stats.pop("points"), method, shares.min() * count, r_hat=r_hat, stats=stats)


class Failure(NamedTuple):
    """Why a stage has no draws that meet the standard, with those that it does have."""

    reason: str
    sample: Sample | None = None
    #: Each wanted coordinate's part in the trouble, where that is known.
    blame: np.ndarray | None = None
