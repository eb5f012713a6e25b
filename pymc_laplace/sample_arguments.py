"""What the arguments of `pm.sample` mean to `laplace_fit`."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata

from pymc_laplace.graph.extras import extra_draws

# Leaving these out changes how the draws are reached, but not what is returned.
_NO_EFFECT = {
    "the fit warms up for as long as it needs, and keeps no warm-up draws": (
        *("tune", "discard_tuned_samples", "save_warmup"),
    ),
    "the fit chooses and sets up its own method": (
        *("step", "nuts_sampler", "inference_method", "max_treedepth", "step_scale"),
        *("init", "n_init", "jitter_max_retries"),
    ),
    "the fit always checks its accuracy": ("compute_convergence_checks", "keep_warning_stat"),
    "the fit runs on threads, which cores= limits": ("mp_ctx", "blas_cores"),
    "the fit chooses how to evaluate the model": ("backend", "compile_kwargs"),
    "the bar has one theme": ("progressbar_theme",),
}
_REASONS = {name: reason for reason, names in _NO_EFFECT.items() for name in names}
# With these, the caller counts on something that will not happen.
_REFUSED = {
    "trace": "the draws are made in memory. Save the result with its to_netcdf or to_zarr",
    "callback": "the draws are made all at once, not one by one. Leave it out",
    "return_inferencedata": "there is no MultiTrace. Read the draws from the result's posterior",
}


@dataclass(frozen=True)
class IdataOptions:
    """The contents of `idata_kwargs`."""

    log_likelihood: bool | Sequence[str] = False
    log_prior: bool | Sequence[str] = False
    include_transformed: bool = False
    coords: Mapping[str, Any] | None = None
    dims: Mapping[str, Sequence[str]] | None = None

    @property
    def needs_free_variables(self) -> bool:
        """Whether something has to be computed from the draws."""
        return bool(self.log_likelihood or self.log_prior or self.include_transformed)

    def check(self, model: pm.Model) -> None:
        """Refuse wrong names before the fit rather than after it."""
        self._chosen("log_likelihood", model.observed_RVs)
        self._chosen("log_prior", model.free_RVs)

    def _chosen(self, option: str, variables: Sequence[Any]) -> list[str]:
        wanted, names = getattr(self, option), [variable.name for variable in variables]
        if not wanted or wanted is True:
            return names if wanted else []
        wanted = [wanted] if isinstance(wanted, str) else list(wanted)
        if not set(wanted) <= set(names):
            raise ValueError(f"idata_kwargs has {option}={wanted}; use True, or some of {names}.")
        return wanted

    def apply(self, result: xr.DataTree, model: pm.Model) -> None:
        """Add what was asked for to a result."""
        if self.needs_free_variables:
            self._add_groups(result, model)
        if self.coords or self.dims:
            for name in result.children.keys() - {"fit", "sample_stats"}:
                result[name] = self._labelled(result[name].to_dataset())

    def _add_groups(self, result: xr.DataTree, model: pm.Model) -> None:
        posterior = result["posterior"].to_dataset()
        groups = extra_draws(
            model,
            posterior,
            self._chosen("log_likelihood", model.observed_RVs),
            self._chosen("log_prior", model.free_RVs),
            self.include_transformed,
        )
        coords, dims = coords_and_dims_for_inferencedata(model)
        for group, arrays in groups.items():
            # A multivariate density has only the leading dims of its variable.
            leading: Any = {name: dims.get(name, [])[: a.ndim - 2] for name, a in arrays.items()}
            added = dict_to_dataset(arrays, coords=coords, dims=leading, check_conventions=False)
            result[group] = posterior.assign(added) if group == "posterior" else added

    def _labelled(self, group: xr.Dataset) -> xr.Dataset:
        variables = {}
        for name, variable in group.data_vars.items():
            own = [dim for dim in variable.dims if dim not in ("chain", "draw")]
            names = (self.dims or {}).get(str(name), ())
            variables[name] = variable.rename(dict(zip(own, names, strict=False)))
        group = xr.Dataset(variables, attrs=group.attrs)
        return group.assign_coords(
            {dim: list(labels) for dim, labels in (self.coords or {}).items() if dim in group.dims}
        )


@dataclass
class SampleArguments:
    """The arguments of `pm.sample` that take effect, and notes on those that do not."""

    target_accept: float | None = None
    idata: IdataOptions = field(default_factory=IdataOptions)
    notes: list[str] = field(default_factory=list)


def read_sample_arguments(
    given: Mapping[str, Any],
    target_accept: float | None,
    idata_kwargs: Mapping[str, Any] | None,
    own: Collection[str],
) -> SampleArguments:
    """Sort the keywords that `laplace_fit` was given beyond its `own`."""
    rest = dict(given)
    nuts = dict(rest.pop("nuts_sampler_kwargs", None) or {}) | dict(rest.pop("nuts", None) or {})
    nested = nuts.pop("target_accept", None)
    if target_accept is not None and nested not in (None, target_accept):
        raise ValueError("target_accept is given twice, once inside nuts=. Keep one.")
    target_accept = nested if target_accept is None else target_accept
    if target_accept is not None and not 0 < target_accept < 1:
        raise ValueError(f"target_accept is {target_accept!r}; use a number between 0 and 1.")

    idata = dict(idata_kwargs or {})
    if "save_warmup" in idata:
        rest["save_warmup"] = idata.pop("save_warmup")
    options = [option.name for option in fields(IdataOptions)]
    if unknown := sorted(idata.keys() - options):
        raise ValueError(f"idata_kwargs has {unknown}; laplace_fit takes {options}.")

    notes = [f"nuts has no effect with {sorted(nuts)}: {_REASONS['step']}."] if nuts else []
    for name, value in rest.items():
        if name in _REASONS:
            notes.append(f"{name} has no effect: {_REASONS[name]}.")
        elif name not in _REFUSED:
            close = difflib.get_close_matches(name, [*own, *_REASONS], 1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(own)}."
            raise TypeError(f"laplace_fit has no argument {name!r}. {remedy}")
        elif value is not (True if name == "return_inferencedata" else None):
            raise ValueError(f"laplace_fit cannot honour {name}=: {_REFUSED[name]}.")
    return SampleArguments(target_accept, IdataOptions(**idata), notes)
