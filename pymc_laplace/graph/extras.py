"""Quantities that `pm.sample` adds to a result on request."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_transformed_name

from pymc_laplace.backend.program import Program, full_batch
from pymc_laplace.graph.pointwise import input_draws, untransformed_graph

type Arrays = dict[str, np.ndarray]


def extra_draws(
    model: pm.Model,
    posterior: xr.Dataset,
    log_likelihood: Sequence[str],
    log_prior: Sequence[str],
    transformed: bool,
) -> dict[str, Arrays]:
    """Return the named variables' log densities and the transformed values, by group.

    Each array has chain and draw as its first axes.
    """
    graph = untransformed_graph(model)
    transforms = {block.rv: model.rvs_to_transforms[block.rv] for block in graph.blocks}
    unconstrained = {
        get_transformed_name(rv.name, transform): transform.forward(rv, *rv.owner.inputs)
        for rv, transform in transforms.items()
        if transformed and transform is not None
    }
    groups = {
        "log_likelihood": {name: graph.likelihoods[name] for name in log_likelihood},
        "log_prior": {name: graph.priors[name] for name in log_prior if name in graph.priors},
        "posterior": dict(
            zip(unconstrained, graph.express(list(unconstrained.values())), strict=True)
        ),
    }
    inputs, sizes = (
        input_draws(graph, posterior),
        (posterior.sizes["chain"], posterior.sizes["draw"]),
    )

    def evaluate(variable: object) -> np.ndarray:
        (values,) = Program(graph.examples(), graph.data, [variable]).in_chunks(*inputs)
        values = np.moveaxis(full_batch(values, inputs[0].shape[-1]), -1, 0)
        return values.reshape(*sizes, *values.shape[1:])

    with np.errstate(all="ignore"):
        return {
            group: {name: evaluate(variable) for name, variable in variables.items()}
            for group, variables in groups.items()
            if variables
        }
