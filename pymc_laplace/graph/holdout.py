"""A model with some of its observations left out."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_laplace.graph.leaves import find_leaves


def without_rows(model: pm.Model, name: str, kept: np.ndarray) -> pm.Model:
    """Return a model in which each row of one likelihood term counts by its share in `kept`.

    It has the same free variables, so a group with no rows left keeps its effect, which then
    follows the prior. The model that is given does not change, and its data is not copied.
    """
    term = model[name] if model[name] in model.potentials else _log_density(model, model[name])
    if hasattr(term.type, "dims"):
        term = term.values
    share = pt.constant(kept.reshape(-1, *[1] * (term.ndim - 1)))
    leaves = find_leaves(model)
    for other in [*model.basic_RVs, *model.potentials]:
        if other not in leaves and model[name] in ancestors(other.owner.inputs):
            raise ValueError(
                f"'{other.name}' depends on '{name}', whose rows therefore cannot be left out. "
                "Give it their values as pm.Data, if it is to keep seeing them."
            )
    with pm.Model(model=None) as reduced:
        for dim, labels in model.coords.items():
            reduced.add_coord(dim, labels, length=model.dim_lengths[dim])
        for rv in model.basic_RVs:
            if rv is model[name] or rv in leaves:
                continue
            options = {"observed": model.rvs_to_values[rv]}
            if rv in model.free_RVs:
                options = {
                    "default_transform": model.rvs_to_transforms[rv],
                    "initval": model.rvs_to_initial_values[rv],
                }
            reduced.register_rv(rv, rv.name, dims=model.named_vars_to_dims.get(rv.name), **options)
        for potential in model.potentials:
            if potential is not model[name]:
                pm.Potential(potential.name, potential)
        # A row that is left out may be impossible under the parameters, and 0 × -inf is NaN.
        pm.Potential(name, pt.switch(share > 0, share * term, 0.0))
    return reduced


def _log_density(model: pm.Model, observed: Any) -> Any:
    """Write an observed variable's log density in terms of the free variables themselves."""
    stand_ins = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
    values = stand_ins | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    term = conditional_logp(values)[values[observed]]
    return graph_replace(term, {value: rv for rv, value in stand_ins.items()}, strict=False)
