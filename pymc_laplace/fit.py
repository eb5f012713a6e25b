"""`laplace_fit`: wires a model through the bridge and the inference into a result."""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.bridge import describe
from pymc_laplace.bridge.draws import named_draws, select_variables
from pymc_laplace.bridge.graph import ModelGraph
from pymc_laplace.bridge.route import infer
from pymc_laplace.errors import LaplaceWarning
from pymc_laplace.inference.mode import NoModeError
from pymc_laplace.inference.posterior import Posterior, Request
from pymc_laplace.inference.weights import Evidence
from pymc_laplace.parallel import single_threaded_blas
from pymc_laplace.progress import progress_bar
from pymc_laplace.results import assemble, fit_group

# Under PyMC's logger, so that it is shown, and silenced, as `pm.sample`'s messages are.
_log = logging.getLogger("pymc.laplace")

# Below this many parameters, BLAS's threads only get in the way of ours.
_THREADED_ALGEBRA = 600


def laplace_fit(
    model: pm.Model | None = None,
    *,
    approximation: Literal["auto", "normal", "student_t"] = "auto",
    nu: float = 5,
    space: Literal["unconstrained", "original"] = "unconstrained",
    draws: int = 1000,
    chains: int = 4,
    initvals: Mapping[Any, Any] | None = None,
    var_names: Sequence[str] | None = None,
    latent: Sequence[str] | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    quiet: bool = False,
) -> xr.DataTree:
    """Draw from a model's posterior, starting from its Laplace approximation N(m, J⁻¹).

    Parameters
    ----------
    model : pymc.Model, optional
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

    Returns
    -------
    xarray.DataTree
        ``posterior``, ``observed_data`` and ``constant_data`` as from `pymc.sample`, and ``fit``
        with m, J⁻¹, the log evidence and the diagnostics.

    Raises
    ------
    LaplaceError
        If the posterior has no usable mode, or ``"auto"`` cannot reach it within its budget.

    Warns
    -----
    LaplaceWarning
        If ``"normal"`` or ``"student_t"`` is a poor approximation.
    """
    started = time.perf_counter()
    _check_options(approximation, space, nu, draws, chains)
    model = pm.modelcontext(model)
    variables = select_variables(model, _as_list(var_names))
    if latent is None and approximation != "auto":
        latent = ()
    rng = np.random.default_rng(random_seed)

    with np.errstate(all="ignore"), progress_bar(progressbar and not quiet) as progress:
        graph = ModelGraph(model, rng, space == "unconstrained", initvals, _as_list(latent))
        request = Request(approximation, nu, draws * chains, rng, progress)
        try:
            with single_threaded_blas() if graph.size < _THREADED_ALGEBRA else nullcontext():
                posterior, target = infer(graph, request, insist=latent is not None)
        except NoModeError as error:
            raise describe.explain(error, graph) from None
        values = named_draws(graph, variables, posterior.sample.points, rng)

    evidence = posterior.evidence
    if describe.improper_priors(model):
        evidence = Evidence(np.nan, np.nan, "undefined")
    integrated = [block.name for block in graph.blocks if block.at.start < (target.inner or 0)]
    attrs = {
        "approximation": approximation,
        "space": space,
        "hessian": "differenced gradient" if target.differenced else "exact",
        "integrated": ", ".join(integrated + [rv.name for rv in graph.leaves]),
        **({"nu": float(nu)} if approximation == "student_t" else {}),
    }
    effects = graph.extent(graph.hierarchy.effects)
    fit = fit_group(posterior, evidence, describe.labels(graph, effects), attrs)
    result = assemble(model, values, chains, fit)
    result["posterior"].attrs["sampling_time"] = seconds = time.perf_counter() - started
    _report(posterior, approximation, seconds, quiet)
    return result


def _as_list(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _check_options(approximation: str, space: str, nu: float, draws: int, chains: int) -> None:
    if approximation not in ("auto", "normal", "student_t"):
        raise ValueError(
            f"approximation is {approximation!r}; use 'auto', 'normal' or 'student_t'."
        )
    if space not in ("unconstrained", "original"):
        raise ValueError(f"space is {space!r}; use 'unconstrained' or 'original'.")
    if not 0 < nu < np.inf:
        raise ValueError(f"nu is {nu!r}; use a positive, finite number.")
    for name, count in (("draws", draws), ("chains", chains)):
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} is {count!r}; use a whole number of at least 1.")


def _report(posterior: Posterior, approximation: str, seconds: float, quiet: bool) -> None:
    sample = posterior.sample
    error = f"{posterior.mean_error:.2f} sd in a mean and {posterior.sd_error:.0%} in an sd"
    if not quiet:
        modes = f" over {posterior.modes} modes" if posterior.modes > 1 else ""
        _log.info(
            f"Laplace fit by {sample.method}{modes} in {seconds:.2f} s: effective sample size "
            f"{sample.ess:.0f}, Pareto k {sample.pareto_k:.2f}; the plain normal is off by {error}."
        )
    if approximation != "auto" and posterior.poor:
        warnings.warn(
            f"The Laplace approximation is poor here: it is off by about {error} "
            f"(Pareto k {sample.pareto_k:.2f}). approximation='auto' corrects it.",
            LaplaceWarning,
            stacklevel=3,
        )
