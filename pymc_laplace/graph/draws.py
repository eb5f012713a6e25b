"""From flat points back to the model's named variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_laplace.backend.program import Program
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.truncated import truncated_normal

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
    """Compute the variables at each point, with the draw as the first axis."""
    needed = set(ancestors(variables))
    examples, leaves = graph.examples(), []
    for rv in (rv for rv in graph.leaves if rv in needed):
        size, parameters = rv.owner.inputs[1], rv.owner.op.dist_params(rv.owner)
        shape = [size] if isinstance(size.type, pt.TensorType) else []
        program = Program(graph.examples(), graph.data, graph.express([*parameters, *shape]))
        outputs = program(*graph.examples().values())
        core = np.broadcast_shapes(*program.shapes[:4], *(tuple(s[:, 0]) for s in outputs[4:]))
        value = pt.TensorType("float64", core)(rv.name)
        graph.bind(rv, value)
        examples[value] = np.ones((*core, 2))
        leaves.append((program, core))
    program = Program(examples, graph.data, graph.express(variables))

    count = points.shape[1]
    draws = {
        variable.name: np.empty((count, *shape), variable.type.dtype)
        for variable, shape in zip(variables, program.shapes, strict=True)
    }
    widths = [program.width, graph.size, *(np.prod(core, dtype=int) for _, core in leaves)]
    step = max(1, _BLOCK_ELEMENTS // max(widths))
    for start in range(0, count, step):
        inputs = graph.split(points[:, start : start + step])
        batch = inputs[0].shape[-1]
        drawn = []
        for leaf, core in leaves:
            mu, *others = leaf.in_chunks(*inputs)[:4]
            drawn.append(truncated_normal(rng, np.broadcast_to(mu, (*core, batch)), *others))
        for output, values in zip(draws.values(), program.in_chunks(*inputs, *drawn), strict=True):
            output[start : start + step] = np.moveaxis(values, -1, 0)
    return draws
