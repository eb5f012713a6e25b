"""Results in Bambi's terms, and back.

Bambi's PyMC model has centred predictors, so its intercept is not the one that Bambi reports and
predicts with. The two conversions are Bambi's own private methods, used only in this file.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.graph.draws import select_variables


def is_bambi(model: Any) -> bool:
    """Tell a Bambi model, without importing Bambi."""
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


def is_bambis_graph(model: pm.Model) -> bool:
    """Tell the PyMC model inside a Bambi model by the name that Bambi gives to rows."""
    return "bambi" in sys.modules and "__obs__" in model.coords


def pymc_model(model: Any) -> pm.Model:
    """Return the PyMC model of a Bambi model, a PyMC model or the context."""
    if is_bambi(model):
        if not model.built:
            model.build()
        return model.backend.model
    if model is not None and not hasattr(model, "free_RVs"):
        raise TypeError(f"model is a {type(model).__name__}. Pass a PyMC or Bambi model.")
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise TypeError("There is no model in context. Pass model=, or call inside `with model:`.")
    return pm.modelcontext(model)


class BambiLayout:
    """Which variables a fit of a Bambi model computes, and how its result is laid out."""

    def __init__(
        self,
        model: Any,
        var_names: Sequence[str] | None,
        include_response_params: bool = False,
        omit_offsets: bool = True,
    ) -> None:
        self._model, self._wanted = model, var_names
        graph = pymc_model(model)
        select_variables(graph, var_names)
        per_row = {_name(parameter) for parameter in model.conditional_parameters.values()}
        self._per_row = per_row if include_response_params else per_row & set(var_names or ())
        self._omit_offsets = omit_offsets and var_names is None
        if var_names is None or self._per_row:
            names = [variable.name for variable in select_variables(graph, None)]
        else:
            names = [*var_names, *(n for a, b, _ in _centred_terms(model) for n in (a, *b))]
        #: What to fit. Bambi computes the per-row parameters from these.
        self.var_names = [name for name in dict.fromkeys(names) if name not in per_row]

    def convert(self, result: xr.DataTree) -> xr.DataTree:
        """Turn a fit of the PyMC model into what `bambi.Model.fit` returns."""
        if "fit" in result.children:
            fit = result["fit"].to_dataset()
            for terms in _centred_terms(self._model):
                fit = _uncentre(fit, *terms)
            result["fit"] = fit
        backend = self._model.backend
        result = backend._clean_results(result, self._omit_offsets, bool(self._per_row))
        backend.fit = True
        if self._wanted is not None:
            keep = dict.fromkeys([*self._wanted, *sorted(self._per_row)])
            result["posterior"] = result["posterior"].to_dataset()[list(keep)]
        return result


def graph_posterior(idata: xr.DataTree, model: Any) -> xr.Dataset:
    """Return a result's draws as the variables of the model's PyMC graph."""
    posterior = idata["posterior"].to_dataset()
    if posterior.attrs.get("modeling_interface") != "bambi":
        return posterior
    if not is_bambi(model):
        raise ValueError(
            "This is a result of a Bambi model, whose intercept is not that of the PyMC model "
            "inside it. Pass the Bambi model itself."
        )
    graph = pymc_model(model)
    # Bambi rebuilds these from the others.
    needed = {rv.name for rv in graph.free_RVs if not rv.name.endswith("_offset")}
    needed |= {rv.name.removesuffix("_offset") for rv in graph.free_RVs}
    if not needed <= posterior.keys():
        return posterior[[]]
    return model._re_center_intercept(idata)["posterior"].to_dataset()


def _name(term: Any) -> str:
    return term.alias or term.name


def _centred_terms(model: Any) -> Iterator[tuple[str, list[str], np.ndarray]]:
    """Yield each intercept, the slopes beside it, and the means taken off their columns."""
    for built in model.backend.distributional_components.values():
        if (design := built.design_matrix_without_intercept) is not None:
            slopes = [_name(term) for term in built.component.common_terms.values()]
            yield _name(built.component.intercept_term), slopes, design.mean(axis=0)


def _uncentre(fit: xr.Dataset, intercept: str, slopes: list[str], means: np.ndarray) -> xr.Dataset:
    """Move the normal approximation's intercept to the data's scale, where that map is linear."""
    labels = fit["rows"].to_numpy().tolist()

    def positions(name: str) -> list[int]:
        return [i for i, text in enumerate(labels) if text == name or text.startswith(f"{name}[")]

    own, others = positions(intercept), [i for name in slopes for i in positions(name)]
    if not own or len(others) != len(own) * len(means):
        # Some are transformed or integrated out, so the label has to say what the entry is.
        for i in own:
            labels[i] = labels[i].replace(intercept, f"{intercept}_centered", 1)
        return fit.assign_coords(rows=labels, columns=labels)
    fit = fit.copy(deep=True)
    shift = np.kron(means, np.eye(len(own)))
    covariance = fit["covariance_matrix"].to_numpy()
    for array in (fit["mean_vector"].to_numpy(), covariance, covariance.T):
        array[own] -= shift @ array[others]
    return fit
