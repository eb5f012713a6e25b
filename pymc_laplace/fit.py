"""`laplace_fit` and the checks of its arguments."""

import inspect
import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.bambi_models import BambiLayout, is_bambi, is_bambis_graph, pymc_model
from pymc_laplace.engine import fit_model
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.draws import select_variables
from pymc_laplace.models.stored import store_blueprint
from pymc_laplace.parallel import limit_cores
from pymc_laplace.sample_arguments import read_sample_arguments

_log = logging.getLogger("pymc.laplace")

_INNER_MODEL = (
    "This looks like the PyMC model inside a Bambi model. Its intercept is that of centred "
    "predictors, so Bambi's predict would be wrong on this result. Pass the Bambi model itself."
)


def laplace_fit(
    model_or_draws: Any = None,
    /,
    *,
    model: Any = None,
    approximation: Literal["auto", "normal", "student_t"] = "auto",
    nu: float = 5,
    space: Literal["unconstrained", "original"] = "unconstrained",
    draws: int = 1000,
    chains: int | None = 4,
    initvals: Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None = None,
    var_names: Sequence[str] | None = None,
    latent: Sequence[str] | None = None,
    random_seed: int | Sequence[int] | np.random.Generator | None = None,
    progressbar: bool = True,
    quiet: bool = False,
    cores: int | None = None,
    target_accept: float | None = None,
    idata_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model's posterior, starting from its Laplace approximation N(m, J⁻¹).

    Parameters
    ----------
    model_or_draws : optional
        `model`, or `draws` as in ``pm.sample(2000)``.
    model : pymc.Model or bambi.Model, optional
        A model whose free variables are all continuous. By default, the model context.
    approximation : {"auto", "normal", "student_t"}
        ``"auto"`` measures the normal approximation's error and corrects it, looks for other
        modes, and integrates random effects out. The others are the textbook approximations.
    nu : float
        Degrees of freedom of ``"student_t"``, whose scale matrix is J⁻¹.
    space : {"unconstrained", "original"}
        Approximate on PyMC's transformed space, Jacobian included, or without transforms.
    draws, chains : int
        The posterior has `chains` rows of `draws` draws.
    initvals : dict, optional
        Where the search for the mode starts, by variable name.
    var_names : list of str, optional
        The variables to keep. By default, all free variables and Deterministics.
    latent : list of str, optional
        The variables to integrate out by an inner Laplace approximation. By default ``"auto"``
        finds them and the other approximations integrate none.
    random_seed : int or numpy.random.Generator, optional
        Makes the draws reproducible.
    progressbar : bool
        Show a bar once a fit has taken a second.
    quiet : bool
        Show neither the bar nor the line that says what was done.
    cores : int, optional
        The most cores to use. By default, all that the process may.
    target_accept : float, optional
        The acceptance rate that Markov chains aim at, if the fit needs chains.
    idata_kwargs : dict, optional
        ``log_likelihood``, ``log_prior``, ``include_transformed``, ``coords`` and ``dims``, as in
        `pymc.sample`.
    **kwargs
        For a Bambi model, ``include_response_params`` and ``omit_offsets``, as in its ``fit``.
        Other arguments of `pymc.sample`, such as ``tune``, have no effect, and a line says why.

    Returns
    -------
    xarray.DataTree
        The groups that `pymc.sample` or a Bambi model's ``fit`` gives, and ``fit`` with m, J⁻¹,
        the log evidence and the diagnostics.

    Raises
    ------
    LaplaceError
        If the posterior has no usable mode, or ``"auto"`` cannot reach it within its budget.

    Warns
    -----
    LaplaceWarning
        If ``"normal"`` or ``"student_t"`` is a poor approximation.
    """
    if isinstance(model_or_draws, int | np.integer):
        draws = int(model_or_draws)
    elif model_or_draws is not None:
        if model is not None:
            raise TypeError("The model is given twice. Pass it first, or as model=.")
        model = model_or_draws
    chains = 4 if chains is None else chains
    counts = {"draws": draws, "chains": chains} | ({} if cores is None else {"cores": cores})
    _check_options(approximation, space, nu, **counts)
    graph, var_names = pymc_model(model), _as_list(var_names)
    layout = _bambi_layout(model, graph, var_names, kwargs)
    arguments = read_sample_arguments(kwargs, target_accept, idata_kwargs, _OWN_ARGUMENTS)
    arguments.idata.check(graph)
    if isinstance(initvals, Sequence):
        arguments.notes.append("Only the first of initvals is used: the fit has one start.")
        initvals = next(filter(None, initvals), None)
    if arguments.notes and not quiet:
        _log.info(" ".join(arguments.notes))

    kept = [v.name for v in select_variables(graph, layout.var_names if layout else var_names)]
    needed = graph.free_RVs if arguments.idata.needs_free_variables else []
    borrowed = [rv.name for rv in needed if rv.name not in kept]

    def finish(result: xr.DataTree) -> xr.DataTree:
        arguments.idata.apply(result, graph)
        if borrowed:
            result["posterior"] = result["posterior"].to_dataset().drop_vars(borrowed)
        return layout.convert(result) if layout else store_blueprint(result, graph)

    with nullcontext() if cores is None else limit_cores(cores):
        try:
            result = fit_model(
                graph,
                approximation=approximation,
                nu=nu,
                space=space,
                draws=draws,
                chains=chains,
                initvals=initvals,
                var_names=kept + borrowed,
                latent=_as_list(latent),
                random_seed=np.random.default_rng(random_seed),
                progressbar=bool(progressbar),
                quiet=quiet,
                target_accept=arguments.target_accept,
            )
        except LaplaceError as error:
            if error.result is not None:
                error.result = finish(error.result)
            raise
        return finish(result)


_OWN_ARGUMENTS = [
    name
    for name, parameter in inspect.signature(laplace_fit).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]


def fit_quietly(model: pm.Model, var_names: Collection[str], **options: Any) -> xr.DataTree:
    """Fit a PyMC model for another function's use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _INNER_MODEL)
        return laplace_fit(model, var_names=list(var_names), quiet=True, **options)


def _bambi_layout(
    model: Any, graph: pm.Model, var_names: list[str] | None, kwargs: dict[str, Any]
) -> BambiLayout | None:
    """Take Bambi's own arguments out of `kwargs`."""
    own = {k: kwargs.pop(k) for k in ("include_response_params", "omit_offsets") if k in kwargs}
    if is_bambi(model):
        return BambiLayout(model, var_names, **own)
    if own:
        raise TypeError(f"{' and '.join(own)} is for Bambi models. Choose with var_names= instead.")
    if is_bambis_graph(graph):
        warnings.warn(_INNER_MODEL, stacklevel=3)
    return None


def _as_list(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _check_options(approximation: str, space: str, nu: float, **counts: int) -> None:
    if approximation not in ("auto", "normal", "student_t"):
        raise ValueError(
            f"approximation is {approximation!r}; use 'auto', 'normal' or 'student_t'."
        )
    if space not in ("unconstrained", "original"):
        raise ValueError(f"space is {space!r}; use 'unconstrained' or 'original'.")
    if not 0 < nu < np.inf:
        raise ValueError(f"nu is {nu!r}; use a positive, finite number.")
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} is {count!r}; use a whole number of at least 1.")
