"""Check that a model can be fitted, and find its starting point."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.data import MinibatchOp
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorType

from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.rewrites import fold, op_of, rebuild


def as_tensors(graphs: Sequence[Any]) -> list[Any]:
    """Lower graphs of `pymc.dims` variables to plain tensors."""
    if not any(hasattr(variable.type, "dims") for variable in ancestors(graphs)):
        return list(graphs)
    outputs = [g if isinstance(g.type, TensorType) else g.values for g in graphs]
    return rewrite_graph(rebuild(outputs, {}), include=("lower_xtensor",))


def check_model(model: pm.Model) -> None:
    """Refuse the models that have no smooth, fixed density."""
    if not model.free_RVs:
        raise LaplaceError("The model has no free variable to fit. Give a parameter a prior.")
    for term in model.observed_RVs + model.potentials:
        graphs = [term, model.rvs_to_values.get(term, term)]
        if any(isinstance(op_of(variable), MinibatchOp) for variable in ancestors(graphs)):
            raise LaplaceError(
                f"{term.name} uses pm.Minibatch, so its density changes at every evaluation. "
                "Give it all the data and drop total_size: large data is the fast case here."
            )


def starting_values(
    model: pm.Model,
    rvs: Sequence[Any],
    transforms: Mapping[Any, Any],
    initvals: Mapping[Any, Any] | None,
    rng: np.random.Generator,
) -> dict[Any, np.ndarray]:
    """Return each variable's start on its transformed space."""

    def under(strategies: dict, transformed: bool = True) -> dict[Any, np.ndarray]:
        expressions = as_tensors(
            make_initial_point_expression(
                free_rvs=rvs,
                rvs_to_transforms=transforms,
                initval_strategies=strategies,
                return_transformed=transformed,
            )
        )
        expressions = rebuild(expressions, {}, fold)  # or a variable is drawn just for its shape
        values = evaluate(expressions, seeded(expressions, rng))
        return {rv: np.array(value, dtype=float) for rv, value in zip(rvs, values, strict=True)}

    strategies = dict(model.rvs_to_initial_values)
    start = under(strategies)
    if not initvals:
        return start
    given, transformed = {}, {}
    value_names = {model.rvs_to_values[rv].name: rv for rv in rvs if transforms[rv] is not None}
    names = {rv.name: rv for rv in rvs}
    others = [rv for rv in model.free_RVs if rv not in start]
    left_out = {v.name for rv in others for v in (rv, model.rvs_to_values[rv])}
    plain = under(strategies, transformed=False)
    for key, value in initvals.items():
        name = getattr(key, "name", key)
        if name in names:
            shape = plain[names[name]].shape
            given[names[name]] = value if isinstance(value, str) else _shaped(name, value, shape)
        elif name in value_names:
            transformed[value_names[name]] = _shaped(name, value, start[value_names[name]].shape)
        elif name not in left_out:
            raise ValueError(f"initvals has '{name}', but the free variables are {list(names)}.")
    return under(strategies | given) | transformed


def seeded(graphs: Sequence[Any], rng: np.random.Generator) -> dict:
    """Give every random generator in the graphs a stream from `rng`."""
    leaves = [v for v in ancestors(graphs) if v.owner is None and hasattr(v, "get_value")]
    generators = [v for v in leaves if isinstance(v.get_value(borrow=True), np.random.Generator)]
    return {v: np.random.default_rng(rng.integers(2**63)) for v in generators}


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    value = np.asarray(value, dtype=float)
    if value.shape not in ((), shape):
        raise ValueError(f"initvals['{name}'] has shape {value.shape}; give it shape {shape}.")
    return np.broadcast_to(value, shape).copy()
