"""Keep a blueprint in a result, read it back, and check a model against a fit."""

import json
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.models.blueprint import Blueprint, find_blueprint, get_blueprint
from pymc_laplace.models.fingerprint import make_fingerprint, outcome_totals
from pymc_laplace.models.plain import from_plain, is_close, to_plain

# This many rows, evenly spread, show whether two arrays are the same data.
_COMPARED_ROWS = 2000
# How the columns were passed does not change what the coefficients mean.
_ORIGIN = {"named": None, "is_formula": None}


def store_blueprint(result: xr.DataTree, model: pm.Model) -> xr.DataTree:
    """Add what a builder learnt to the result's `fit` group, as JSON. Other models add nothing."""
    if (blueprint := find_blueprint(model)) is None or (snapshot := blueprint.snapshot) is None:
        return result
    if snapshot.seal is not None and _arrays(model, blueprint)["X"] is snapshot.arrays["X"]:
        snapshot.seal.verify(snapshot.arrays["X"])
    attrs = result["fit"].attrs
    attrs["blueprint"] = json.dumps(to_plain(blueprint), separators=(",", ":"))
    attrs["fingerprint"] = json.dumps(model_fingerprint(model))
    return result


def stored_blueprint(result: Any) -> Blueprint | None:
    """Return the blueprint that a result holds, if any."""
    if (plain := _stored(result, "blueprint")) is None:
        return None
    try:
        blueprint = from_plain(plain)
    except (KeyError, TypeError, ValueError) as error:
        blueprint = error
    if not isinstance(blueprint, Blueprint):
        raise ValueError(
            "The result's blueprint cannot be read. It is damaged, or comes from a later version "
            "of pymc_laplace."
        )
    return blueprint


def stored_fingerprint(result: Any) -> dict[str, Any] | None:
    """Return the totals of the observations that a builder's model was fitted to."""
    return _stored(result, "fingerprint")


def model_fingerprint(model: pm.Model) -> dict[str, Any]:
    """Return the totals of a built model's present observations, which `pm.set_data` may set."""
    blueprint = get_blueprint(model)
    assert blueprint.snapshot is not None
    arrays, built = _arrays(model, blueprint), blueprint.snapshot
    if all(arrays[name] is built.arrays[name] for name in arrays):
        return built.fingerprint
    totals = outcome_totals(arrays, len(blueprint.classes))
    return built.fingerprint | make_fingerprint(len(arrays["y"]), totals)


def blueprint_of(idata: Any, model: pm.Model | None = None, same_rows: bool = False) -> Blueprint:
    """Return the blueprint under which a fit's draws are to be read.

    That is the model's, which has the training rows, once it has been checked against the fit.
    With no model, given or in context, it is the result's own. `same_rows` also demands the
    observations that were fitted, as leaving rows out does.
    """
    is_given = model is not None
    model = model if is_given else pm.Model.get_context(error_if_none=False)
    plain = _stored(idata, "blueprint")
    if plain is not None and not is_given:
        # The model in context may be there for another purpose.
        found = find_blueprint(model)
        if found is None or _difference(plain, to_plain(found)):
            return stored_blueprint(idata)  # type: ignore[return-value]
    if model is None:
        raise TypeError(
            "This result does not hold a builder's blueprint, as those of pm.sample and of format "
            "1 do not. Pass model=, or call inside `with model:`."
        )
    blueprint = get_blueprint(model)
    if plain is None:
        difference = _difference_in_data(idata, model, blueprint, same_rows)
    else:
        difference = _difference(plain, to_plain(blueprint))
        if same_rows and not is_close(stored_fingerprint(idata), model_fingerprint(model)):
            difference = difference or "observations"
        elif same_rows:
            difference = difference or _difference_in_data(idata, model, blueprint, same_rows)
    if difference:
        remedy = "the data that were fitted" + ", or leave model= out" * (plain is not None)
        raise ValueError(
            f"The fit is not of this model: they differ in their {difference}. Build the model "
            f"as it was, from {remedy}."
        )
    return blueprint


def _stored(result: Any, name: str) -> Any:
    fit = getattr(result, "children", {}).get("fit")
    return None if fit is None or name not in fit.attrs else json.loads(fit.attrs[name])


def _arrays(model: pm.Model, blueprint: Blueprint) -> dict[str, Any]:
    """Return the model's present data. Sparse and Dask arrays cannot have been replaced."""
    assert blueprint.snapshot is not None
    arrays = dict(blueprint.snapshot.arrays)
    for name in arrays:
        variable = model.named_vars.get("y_data" if name == "y" else name)
        if hasattr(variable, "get_value"):
            arrays[name] = variable.get_value(borrow=True)
    return arrays


def _difference(stored: dict[str, Any], built: dict[str, Any]) -> str | None:
    """Name the first thing that makes two blueprints read the same draws differently."""

    def parts(plain: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(map(tuple, plain["sources"]["arguments"]["items"]))
        # An offset may come from another column, but not from another expression.
        offset = arguments.get("offset")
        return {
            "link": [plain["link"], plain["covariance"]],
            "classes": plain["classes"],
            "baseline": plain["baseline"],
            "terms": [plain["terms"], plain["intercept"]],
            "groups": plain["groups"],
            "offset": offset if isinstance(offset, dict) else "offset" in arguments,
            "encoding, such as levels, knots or scales": plain["encoding"] | _ORIGIN,
        }

    first, second = parts(stored), parts(built)
    return next((name for name in first if not is_close(first[name], second[name])), None)


def _difference_in_data(
    idata: Any, model: pm.Model, blueprint: Blueprint, same_rows: bool
) -> str | None:
    """Check what the data groups of a result with no blueprint show."""
    groups = getattr(idata, "children", {})
    fitted = {
        name: values
        for group in ("observed_data", "constant_data")
        for name, values in (groups[group].data_vars.items() if group in groups else ())
    }
    assert blueprint.snapshot is not None
    built, present = blueprint.snapshot.arrays, _arrays(model, blueprint)

    def is_same(name: str) -> bool:
        values = fitted[name].to_numpy()
        rows = slice(None, None, len(values) // _COMPARED_ROWS + 1)
        return any(
            own.shape == values.shape and np.allclose(own[rows], values[rows], 1e-7, 1e-10)
            for own in (built[name], present[name])
        )

    names = [name for name in built if name in fitted and isinstance(built[name], np.ndarray)]
    if "X" in names and ("offset" in fitted) != blueprint.has_offset:
        return "offset"
    differing = {name for name in names if not is_same(name)}
    encoding = blueprint.encoding
    # Labels show the meaning of every column but those that were learnt from the rows.
    is_learnt = encoding.smooths or any(factor.state for factor in encoding.expressions)
    if differing and (same_rows or is_learnt):
        return "rows"
    if differing == {"y"} or ("y" in differing and "X" in names and "X" not in differing):
        return "outcomes or baseline"
    return None
