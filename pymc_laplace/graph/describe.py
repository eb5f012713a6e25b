"""Say things about a fit in the model's own names."""

from itertools import product
from typing import Any

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.multivariate import ICARRV
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.model import Block, ModelGraph
from pymc_laplace.graph.roles import family, find_hierarchy
from pymc_laplace.graph.rows import is_lazy
from pymc_laplace.inference.mode import NoModeError

_CAUSES = {
    "start": "The log density or its derivatives are not finite at or near the start, in {names}. "
    "Check that the observed values are in the distribution's support, or pass initvals.",
    "flat": "The posterior has no strict mode: it is flat along {names}. Columns may be "
    "duplicated or collinear, or may separate the classes perfectly. Give these a proper, "
    "narrower prior, or remove the redundancy.",
    "unbounded": "The posterior has no mode: its density keeps rising along {names}. Give these a "
    "proper prior.",
    "rough": "The highest point is on a kink or a boundary in {names}, where curvature is "
    "undefined. Use approximation='auto' or pm.sample, or a smooth prior, or express the bound "
    "through the variable's distribution.",
}


def _axis_labels(model: Any, block: Block) -> list[Any]:
    dims = model.named_vars_to_dims.get(block.rv.name, ())
    coords = [model.coords.get(dim) for dim in dims] if len(dims) == block.start.ndim else []
    return [
        coords[axis] if coords and len(coords[axis] or ()) == size else range(size)
        for axis, size in enumerate(block.start.shape)
    ]


def labels(graph: ModelGraph, first: int = 0) -> list[str]:
    """Name each entry of the flat vector from `first` on, as `pm.find_MAP` does."""
    return [
        f"{block.name}[{','.join(map(str, index))}]" if index else block.name
        for block in graph.blocks
        if block.at.start >= first
        for index in product(*_axis_labels(graph.model, block))
    ]


def improper_priors(model: Any) -> list[str]:
    """Name the variables whose prior does not integrate to one."""
    return [
        rv.name for rv in model.free_RVs if isinstance(family(rv), FlatRV | HalfFlatRV | ICARRV)
    ]


def _bad_data(graph: ModelGraph) -> str | None:
    """Describe the first NaN in the likelihood's data, or failing that the first infinity."""
    found = [
        (v.name, graph.data.get(v, getattr(v, "data", None)))
        for v in ancestors(list(graph.likelihoods.values()))
    ]
    for word, test in (("NaN", np.isnan), ("an infinity", np.isinf)):
        for name, values in found:
            if values is None or is_lazy(values) or sparse.issparse(values) or np.size(values) < 2:
                continue
            if len(where := np.argwhere(test(values))):
                place = ", ".join(
                    f"{a} {i}" for a, i in zip(("row", "column"), where[0], strict=False)
                )
                return f"{name or 'An array in the model'} has {word} at {place}. Fill or drop it."
    return None


def explain(error: NoModeError, graph: ModelGraph) -> LaplaceError:
    """Turn a failed search into an error with the variables, the cause and the remedy."""
    if error.reason == "start" and (bad := _bad_data(graph)):
        return LaplaceError(f"The log density is not finite. {bad}")
    every = labels(graph)
    order = np.argsort(-error.blame, kind="stable")
    guilty = order[error.blame[order] >= 0.1 * error.blame.max()]
    names = ", ".join(every[i] for i in guilty[:8])
    names += f" and {len(guilty) - 8} more" if len(guilty) > 8 else ""
    if error.reason == "start":
        names = ", ".join([names, *graph.likelihoods])
    message = _CAUSES[error.reason].format(names=names)
    hierarchy = find_hierarchy(graph.model, {b.rv: b.start.size for b in graph.blocks}, None)
    if hierarchy.standardised and not graph.hierarchy.effects and error.reason != "start":
        inner = hierarchy.effects + hierarchy.coefficients
        scales = ", ".join(block.name for block in graph.blocks if block.rv not in inner)
        message += (
            f" If a scale ({scales}) shrinks to zero along with "
            f"{', '.join(rv.name for rv in hierarchy.effects)}, there is no joint mode: use "
            "approximation='auto', which integrates the effects out."
        )
    return LaplaceError(message)
