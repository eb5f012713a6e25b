"""A model's gradient at one point, compiled by Numba, for NUTS's many calls."""

from collections.abc import Callable

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_laplace.compat import building_graphs, numba_function
from pymc_laplace.graph.model import ModelGraph


@building_graphs()
def compile_gradient(graph: ModelGraph, plain: Callable) -> Callable:
    """Return a quicker `plain`, which gives the log density and gradient of a flat point."""
    flat = pt.dvector()
    inputs = {block.input: flat[block.at].reshape(block.start.shape) for block in graph.blocks}
    total = pt.add(*(term.sum() for term in [*graph.priors.values(), *graph.likelihoods.values()]))
    total = graph_replace(total, inputs, strict=False)
    variables = [variable for variable in ancestors([total]) if variable in graph.data]
    function = numba_function([flat, *variables], [total, pytensor.grad(total, flat)])
    data = [np.asarray(graph.data[v], v.type.dtype, order="C") for v in variables]

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            value, gradient = function(point, *data)
        except (ArithmeticError, AssertionError, ValueError):  # as the batched program rejects
            return -np.inf, np.zeros_like(point)
        # PyTensor takes 0 × inf in a gradient for NaN, where the batched program does not.
        return plain(point) if value > -np.inf and np.isnan(gradient.sum()) else (value, gradient)

    return evaluate
