"""Assemble a regression: its data, its parameters, their linear predictor and the outcome."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_laplace.data.columns import as_coordinate
from pymc_laplace.models.blueprint import Blueprint, smooth_stem
from pymc_laplace.models.design import Design
from pymc_laplace.models.distributions import LatentNormal, OutcomeRV, weighted_logp
from pymc_laplace.models.earlier import Parameters, add_from_earlier, check_earlier
from pymc_laplace.models.effects import add_effects, add_weights, pair_labels
from pymc_laplace.models.graph_data import add_data
from pymc_laplace.models.lazy_design import make_design
from pymc_laplace.models.priors import add_coefficients
from pymc_laplace.models.recipe import Recipe
from pymc_laplace.models.stored import stored_blueprint

_GIVEN = ("trials", "weights")


def build_regression(
    recipe: Recipe, prior_precision: float | None, prior: Any, latent: bool = False
) -> pm.Model:
    """Build the model that a recipe describes."""
    if latent and {"trials", "weights"} & set(recipe.request.arguments):
        raise ValueError(
            "latent=True has one z per outcome, so it takes neither trials= nor weights=. "
            "Use latent=False, or repeat the rows."
        )
    if latent and recipe.request.is_lazy:
        raise ValueError("latent=True keeps a z for every row, in memory. Use latent=False.")
    if is_earlier := isinstance(prior, xr.DataTree | xr.Dataset):
        if prior_precision is not None:
            raise ValueError("Give prior= or prior_precision=, not both.")
        recipe = replace(recipe, earlier=stored_blueprint(prior))
    design = make_design(recipe)
    blueprint = design.blueprint
    if is_earlier and recipe.earlier is None:
        check_earlier(blueprint)
    # model=None keeps it from joining a model in context.
    with pm.Model(coords=_coords(blueprint), model=None) as model:
        data = _add_arrays(design)
        if is_earlier:
            parameters = add_from_earlier(blueprint, prior)
        else:
            parameters = _add_parameters(design, prior_precision, prior)
        eta = _linear_predictor(blueprint, data, parameters)
        given = {name: values for name, values in sorted(data.items()) if name in _GIVEN}
        if parameters.cutpoints is not None:
            given["cutpoints"] = parameters.cutpoints
        if recipe.request.is_lazy:
            # PyMC would load an observed variable's values to put them in the result.
            pm.Potential("y", weighted_logp(blueprint.link, data["y"], eta, given))
        else:
            # Sized by the predictor, so that new rows need no new labels.
            options = (blueprint.link, *given)
            rv = OutcomeRV.make(eta, *given.values(), options=options, size=eta.shape[:1])
            model.register_rv(rv, "y", observed=data["y"], dims=("observation",))
        if latent:
            _add_latent(eta, data["y"], parameters.cutpoints)
    return blueprint.attach(model)


def _coords(blueprint: Blueprint) -> dict[str, Any]:
    outcomes, encoding = as_coordinate(blueprint.outcomes), blueprint.encoding
    coords = {"feature": blueprint.features, "column": encoding.features, "outcome": outcomes}
    if blueprint.link.by_class:
        coords["class"] = outcomes[1:]
    if blueprint.link.is_ordinal:
        coords["cutpoint"] = blueprint.cutpoints
    for group in blueprint.groups:
        coords[group.dim] = as_coordinate(group.levels)
        if slopes := blueprint.slopes_of(group):
            coords[f"{group.dim}_term"] = slopes.names
            if pairs := pair_labels(slopes):
                coords[f"{group.dim}_pair"] = pairs
    return coords | {smooth_stem(s): np.arange(len(s.names)) for s in encoding.smooths}


def _add_arrays(design: Design) -> dict[str, Any]:
    blueprint = design.blueprint
    columns = {f"{group.dim}_columns": f"{group.dim}_term" for group in blueprint.groups}
    columns |= {f"{name}_basis": name for name in map(smooth_stem, blueprint.encoding.smooths)}
    return {
        name: add_data(
            "y_data" if name == "y" else name,
            values,
            ("observation", columns.get(name, "column"))[: values.ndim],
        )
        for name, values in design.arrays.items()
    }


def _add_parameters(design: Design, prior_precision: float | None, prior: Any) -> Parameters:
    blueprint, by_name = design.blueprint, prior if isinstance(prior, Mapping) else {}
    return Parameters(
        *add_coefficients(design, prior_precision, prior),
        [add_weights(design, smooth, by_name) for smooth in blueprint.encoding.smooths],
        [add_effects(design, grouping, by_name) for grouping in blueprint.groups],
    )


def _linear_predictor(blueprint: Blueprint, data: dict[str, Any], parameters: Parameters) -> Any:
    X, beta = data["X"], parameters.beta
    if beta is None:
        eta = pt.zeros((X.shape[0],))
    else:
        eta = beta[0] + _dot(X, beta[1:]) if blueprint.intercept else _dot(X, beta)
    if blueprint.link.by_class:
        eta = pt.concatenate([pt.zeros((eta.shape[0], 1)), eta], axis=1)
    for smooth, weights in zip(blueprint.encoding.smooths, parameters.weights, strict=True):
        eta += pt.dot(data[f"{smooth_stem(smooth)}_basis"], weights)
    for group, effects in zip(blueprint.groups, parameters.effects, strict=True):
        slopes = blueprint.slopes_of(group)
        for number, effect in enumerate(effects):
            term = effect[data[f"{group.dim}_index"]]
            if slopes is not None and not (slopes.intercept and number == 0):
                term *= pt.shape_padright(data[f"{group.dim}_columns"][:, number], term.ndim - 1)
            eta += term
    return eta + data["offset"] if blueprint.has_offset else eta


def _dot(X: Any, slopes: TensorVariable) -> TensorVariable:
    if not hasattr(X.type, "format"):
        return pt.dot(X, slopes)
    from pytensor.sparse import structured_dot

    return (
        structured_dot(X, slopes) if slopes.ndim == 2 else structured_dot(X, slopes[:, None])[:, 0]
    )


def _add_latent(eta: TensorVariable, y: TensorVariable, cutpoints: TensorVariable | None) -> None:
    """Add `z` given y; its density times that of "y" is the joint density of Albert and Chib."""
    if cutpoints is None:
        lower, upper = pt.switch(y, 0.0, -np.inf), pt.switch(y, np.inf, 0.0)
    else:
        edges = pt.concatenate([[-np.inf], cutpoints, [np.inf]])
        lower, upper = edges[y], edges[y + 1]
    LatentNormal("z", eta, 1.0, lower=lower, upper=upper, dims="observation")
