"""Totals that tell one set of observations from another, in any order and under any labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special


def outcome_totals(arrays: Mapping[str, np.ndarray], classes: int) -> np.ndarray:
    """Return each class's weighted count, then the log of the binomial coefficients' product."""
    y, weights = arrays["y"], arrays.get("weights")
    if (trials := arrays.get("trials")) is None:
        return np.append(np.bincount(y, weights, classes), 0.0)
    ways = special.gammaln(trials + 1) - special.gammaln(y + 1) - special.gammaln(trials - y + 1)
    rows = np.array([trials - y, y, ways])
    return (rows if weights is None else rows * weights).sum(axis=1)


def make_fingerprint(rows: int, totals: np.ndarray) -> dict[str, Any]:
    """Describe the outcomes. A generative model, which explains X too, adds "predictors"."""
    return {"rows": rows, "counts": totals[:-1].tolist(), "binomial": float(totals[-1])}


def same_outcomes(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Tell whether two models explain the same data. A row of weight 2 is two rows."""

    def numbers(fingerprint: Mapping[str, Any]) -> list[float]:
        predictors = sorted(fingerprint.get("predictors", []))
        return [*sorted(fingerprint["counts"]), fingerprint["binomial"], *predictors]

    a, b = numbers(first), numbers(second)
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-9, atol=1e-9)
