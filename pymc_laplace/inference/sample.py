"""The record that every way of drawing returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_laplace.inference.weights import Evidence

#: Told the present stage of a fit and the share of it that is done.
type Progress = Callable[[str, float], None]


class Sample(NamedTuple):
    """Equally weighted draws, one per column, and how they were made."""

    points: np.ndarray
    method: str
    #: Effective sample size of the worst coordinate.
    ess: float
    pareto_k: float
    evidence: Evidence | None
