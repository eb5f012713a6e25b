"""The density of one large normal vector, with a gradient that takes one inversion.

Differentiating through the Cholesky factor takes four times the arithmetic. The direct form is
equation 5.9 of Rasmussen and Williams (2006), "Gaussian Processes for Machine Learning".
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply, Op
from scipy import linalg


def _whiten(residual: Any, covariance: Any) -> tuple[Any, Any]:
    factor = pt.linalg.cholesky(covariance)
    return factor, pt.linalg.solve_triangular(factor, residual, lower=True, b_ndim=1)


class GaussianDensity(SymbolicOp):
    """The log density of a residual, given the lower triangle of its covariance."""

    def build_inner_graph(self, residual: Any, covariance: Any) -> list[Any]:
        """Give -inf, as PyMC does, for a covariance that is not positive definite."""
        factor, white = _whiten(residual, covariance)
        diagonal = pt.diagonal(factor)
        density = -(0.5 * (pt.sqr(white) + np.log(2 * np.pi)) + pt.log(diagonal)).sum()
        return [pt.switch((diagonal > 0).all(), density, -np.inf)]


class LowerInverse(Op):
    """The lower triangle of the inverse of L L', from its Cholesky factor L."""

    __props__ = ()

    def make_node(self, factor: Any) -> Apply:
        """Declare a matrix like the factor."""
        return Apply(self, [factor], [factor.type()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        """Invert one matrix."""
        outputs[0][0] = np.tril(linalg.cho_solve((inputs[0], True), np.eye(len(inputs[0]))))

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        """Use d(A⁻¹) = -A⁻¹ dA A⁻¹."""
        inverse, g = outputs[0] + pt.tril(outputs[0], -1).T, pt.tril(cotangents[0])
        return [-pt.tril(inverse @ (g + g.T) @ (inverse @ inputs[0]))]


def gaussian_slope(op: Any, i: int, g: Any, z: Any, residual: Any, covariance: Any) -> Any:
    """Return the cotangent of the residual (i = 0) or of the covariance."""
    factor, white = _whiten(residual, covariance)
    solved = pt.linalg.solve_triangular(factor.T, white, lower=False, b_ndim=1)
    if i == 0:
        return -g * solved
    order = residual.type.shape[0] or residual.shape[0]
    halved = pt.tri(order, dtype="float64") - 0.5 * pt.eye(order, dtype="float64")
    return g * halved * (solved[:, None] * solved - LowerInverse()(factor))
