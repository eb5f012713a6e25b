"""Say things about a fit in the model's own names."""

from itertools import product
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.transforms import Ordered
from pytensor.graph.traversal import ancestors
from scipy import sparse, special

from pymc_laplace.compat import default_transform, has_own_transform
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.model import Block, ModelGraph
from pymc_laplace.graph.rewrites import op_of
from pymc_laplace.graph.roles import find_hierarchy, is_improper
from pymc_laplace.graph.rows import is_lazy
from pymc_laplace.inference.optimize.newton import NoMode
from pymc_laplace.inference.samplers.sample import Failure

_CAUSES = {
    "start": "The log density or its gradient is not finite at the start or at draws from the "
    "prior, in {names}. Check that the observed values are possible, or pass initvals.",
    "flat": "The posterior has no strict mode: it is flat along {names}. Columns may be "
    "duplicated or collinear, or may separate the classes perfectly. {remedy}",
    "unbounded": "The posterior has no mode: its density keeps rising along {names}, or never "
    "falls. {remedy}",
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


def log_prior_mass(graph: ModelGraph) -> float:
    """Return the log of what the prior's density integrates to, or NaN if that is not known."""
    model, total = graph.model, 0.0
    if any(map(is_improper, model.free_RVs)) or any(map(_is_wall, model.potentials)):
        return np.nan
    for block in graph.blocks:
        rv, own = block.rv, model.rvs_to_transforms[block.rv]
        if not (graph.transforms[rv] and has_own_transform(model, rv)):
            continue
        default = getattr(default_transform(rv), "name", "")
        for part in (p for p in getattr(own, "transform_list", [own]) if p.name != default):
            # Ordering k exchangeable elements keeps one of their k! arrangements.
            if not (isinstance(part, Ordered) and not part.positive and _is_exchangeable(rv)):
                return np.nan
            total -= special.gammaln(block.start.shape[-1] + 1) * block.start[..., 0].size
    return total


def _is_exchangeable(rv: Any) -> bool:
    if getattr(rv.owner.op, "ndim_supp", None) != 0:
        return False
    return all(
        p.type.shape[-1:] in ((), (1,))
        or (hasattr(p, "data") and (p.data == p.data[..., :1]).all())
        for p in rv.owner.op.dist_params(rv.owner)
    )


def _is_wall(potential: Any) -> bool:
    """Tell a constraint, which cuts the prior's mass by an unknown share, from a likelihood."""
    while potential.owner and len(potential.owner.inputs) == 1 and potential.type.dtype != "bool":
        potential = potential.owner.inputs[0]
    if potential.type.dtype == "bool":
        return True
    is_switch = isinstance(op_of(potential), ps.Switch)
    return is_switch and not any(v.name for v in ancestors(potential.owner.inputs[1:]))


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


def _culprits(graph: ModelGraph, blame: np.ndarray) -> tuple[str, list[Block]]:
    """Name the trailing coordinates that bear much of the blame, and return their variables."""
    first, blame = graph.size - len(blame), np.abs(np.nan_to_num(blame, nan=1))
    order = np.argsort(-blame, kind="stable")
    guilty, every = first + order[blame[order] >= 0.1 * blame.max()], labels(graph)
    names = ", ".join(every[i] for i in guilty[:8])
    names += f" and {len(guilty) - 8} more" if len(guilty) > 8 else ""
    return names, [b for b in graph.blocks if ((b.at.start <= guilty) & (guilty < b.at.stop)).any()]


def _remedy(blocks: list[Block], otherwise: str) -> str:
    flat = ", ".join(block.rv.name for block in blocks if is_improper(block.rv))
    return f"Give {flat} a proper prior." if flat else otherwise


def explain(failure: NoMode, graph: ModelGraph) -> LaplaceError:
    """Turn a failed search into an error with the variables, the cause and the remedy."""
    if failure.reason == "start" and (bad := _bad_data(graph)):
        return LaplaceError(f"The log density is not finite. {bad}")
    names, blocks = _culprits(graph, failure.blame)
    if failure.reason == "start":
        names = ", ".join([names, *graph.likelihoods])
    remedy = _remedy(blocks, "Narrow their priors, or remove the redundancy.")
    message = _CAUSES[failure.reason].format(names=names, remedy=remedy)
    hierarchy = find_hierarchy(graph.model, {b.rv: b.start.size for b in graph.blocks}, None)
    if hierarchy.standardised and not graph.hierarchy.effects and failure.reason != "start":
        inner = hierarchy.effects + hierarchy.coefficients
        scales = ", ".join(block.name for block in graph.blocks if block.rv not in inner)
        message += (
            f" If a scale ({scales}) shrinks to zero along with "
            f"{', '.join(rv.name for rv in hierarchy.effects)}, there is no joint mode: use "
            "approximation='auto', which integrates the effects out."
        )
    return LaplaceError(message)


def explain_sampling(failure: Failure, graph: ModelGraph, modes: int) -> str:
    """Say why even the last stage has no draws to stand behind."""
    message, blocks = f"The posterior could not be sampled: {failure.reason}.", graph.blocks
    if failure.blame is not None:
        names, blocks = _culprits(graph, failure.blame**2)
        message += f" The slowest to mix are {names}."
    if modes > 1:
        return message + (
            f" It has at least {modes} modes. If they are relabellings of each other, order the "
            "components (transform=ordered) or fix a sign; otherwise use pm.sample_smc."
        )
    otherwise = "Look for a funnel, a ridge or a jump in the density, and reparameterise it."
    return f"{message} {_remedy(blocks, otherwise)}"
