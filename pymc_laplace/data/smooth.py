"""The curved part of `s(x)`: a cubic regression spline in its mixed-model form.

See Wood (2017), Generalized Additive Models, sections 5.3.1 and 5.8. Independent normal weights on
this basis penalise the integral of the squared second derivative.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.columns import to_numbers
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.terms import Columns

_MAX_KNOTS = 200


@dataclass(frozen=True)
class Smooth:
    """Natural cubic splines through given values at the knots. Past the ends they are straight."""

    expression: Expression
    knots: np.ndarray
    values: np.ndarray  # (knot, basis function)

    @property
    def term(self) -> str:
        """How a formula writes it."""
        return f"s({self.expression})"

    @property
    def names(self) -> list[str]:
        """The names of the basis functions."""
        return [f"{self.term}[{i}]" for i in range(self.values.shape[1])]

    def matrix(self, data: Columns, rows: int) -> np.ndarray:
        """Return the basis at these rows."""
        return _interpolate(self.knots, self.values, _read(self.expression, data))


def learn_smooth(expression: Expression, count: int, data: Columns) -> Smooth:
    """Place knots at quantiles of the distinct values, and whiten the penalty."""
    x = _read(expression, data)
    distinct = np.unique(x)
    if len(distinct) < 4:
        raise ValueError(
            f"s({expression}) needs 4 or more different values, but has {len(distinct)}. "
            f"Use C({expression}), or a plain term."
        )
    if count > _MAX_KNOTS:
        raise ValueError(f"s({expression}) has k={count}; the limit is {_MAX_KNOTS}.")
    knots = np.quantile(distinct, np.linspace(0, 1, min(count, len(distinct))))
    unit = (knots - knots[0]) / np.ptp(knots)
    # The second derivative is a broken line, zero at both ends. Its values at the inner knots
    # are given the covariance that makes its squared integral a sum of squared weights.
    gaps = np.diff(unit)
    overlap = np.diag(gaps[:-1] + gaps[1:]) / 3 + np.diag(gaps[1:-1], -1) / 6
    jumps = np.linalg.cholesky(overlap + np.tril(overlap, -1).T)
    values = np.maximum(unit[:, None] - unit[1:-1], 0) @ jumps

    # The straight part belongs to the ordinary terms, so take it out, as the rows see it.
    basis = _interpolate(knots, values, x)
    line = [np.column_stack([v**0, (v - x.mean()) / x.std()]) for v in (x, knots)]
    straight = np.linalg.lstsq(line[0], basis)[0]
    values, basis = values - line[1] @ straight, basis - line[0] @ straight
    # Rotated to be orthogonal, and scaled so that unit weights give a curve with an sd of 1.
    variances, axes = np.linalg.eigh(basis.T @ basis / len(x))
    values = values @ axes[:, ::-1] / np.sqrt(variances.sum())
    # The signs of eigenvectors are arbitrary, and must not differ between machines.
    return Smooth(expression, knots, values * np.where(values[0] < 0, -1, 1))


def _read(expression: Expression, data: Columns) -> np.ndarray:
    value: Any = expression.evaluate(data)
    if np.ndim(value) != 1:
        raise ValueError(f"s({expression}) needs one number for each row.")
    return to_numbers(pd.Series(np.asarray(value)), f"The argument of s({expression})")


def _interpolate(knots: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(knots, values, bc_type="natural")
    inside = np.clip(x, knots[0], knots[-1])
    matrix, outside = spline(inside), x != inside
    matrix[outside] += (x - inside)[outside, None] * spline(inside[outside], 1)
    return matrix
