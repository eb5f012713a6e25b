"""From flat points back to the model's named variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_laplace.backend.program import Program
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.start import seeded

# Elements of the widest intermediate array in one block of draws.
_BLOCK_ELEMENTS = 2_000_000


def select_variables(model: Any, var_names: Sequence[str] | None) -> list[Any]:
    """Return the free variables and Deterministics to report."""
    available = {variable.name: variable for variable in model.free_RVs + model.deterministics}
    names = list(available if var_names is None else var_names)
    if available and not names:
        raise ValueError(f"var_names is empty. Name some of {list(available)}, or leave it out.")
    if unknown := [name for name in names if name not in available]:
        raise ValueError(f"var_names has {unknown}, but the model has {list(available)}.")
    return [variable for name, variable in available.items() if name in names]


def named_draws(
    graph: ModelGraph, variables: Sequence[Any], points: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Compute the variables at each point, with the draw as the first axis.

    The graph's leaves, and any random variable inside a Deterministic, are drawn given the point.
    The points may lack leading coordinates that none of the variables depends on.
    """
    outputs = graph.express(variables)
    try:
        program = Program(graph.examples(), graph.data | seeded(outputs, rng), outputs)
    except NotImplementedError as error:
        raise LaplaceError(
            f"A variable that is drawn after the fit has no sampler ({error}). Give it a `random` "
            "function, or leave it out of var_names."
        ) from error
    missing, count = graph.size - len(points), points.shape[1]
    draws = {
        variable.name: np.empty((count, *shape), variable.type.dtype)
        for variable, shape in zip(variables, program.shapes, strict=True)
    }
    step = max(1, _BLOCK_ELEMENTS // max(program.width, graph.size))
    for start in range(0, count, step):
        columns = points[:, start : start + step]
        columns = np.pad(columns, ((missing, 0), (0, 0))) if missing else columns
        computed = program.in_chunks(*graph.split(columns))
        for output, values in zip(draws.values(), computed, strict=True):
            output[start : start + step] = np.moveaxis(values, -1, 0)
    return draws
