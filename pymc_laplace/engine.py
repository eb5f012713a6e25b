"""Take a PyMC model through its graph and the inference to a result."""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.errors import LaplaceWarning
from pymc_laplace.graph import describe
from pymc_laplace.graph.draws import named_draws, select_variables
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.route import infer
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


def fit_model(
    model: pm.Model,
    *,
    approximation: Literal["auto", "normal", "student_t"],
    nu: float,
    space: Literal["unconstrained", "original"],
    draws: int,
    chains: int,
    initvals: Mapping[Any, Any] | None,
    var_names: Sequence[str] | None,
    latent: Sequence[str] | None,
    random_seed: int | np.random.Generator | None,
    progressbar: bool,
    quiet: bool,
    target_accept: float | None = None,
) -> xr.DataTree:
    """Do the work of `laplace_fit`, whose arguments these are, once they have been checked."""
    started = time.perf_counter()
    variables = select_variables(model, var_names)
    if latent is None and approximation != "auto":
        latent = ()
    rng = np.random.default_rng(random_seed)

    with np.errstate(all="ignore"), progress_bar(progressbar and not quiet) as progress:
        graph = ModelGraph(model, rng, space == "unconstrained", initvals, latent)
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
            stacklevel=4,
        )
