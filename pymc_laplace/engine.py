"""Take a PyMC model through its graph and the inference to a result."""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.errors import LaplaceError, LaplaceWarning
from pymc_laplace.graph import describe
from pymc_laplace.graph.density import GraphDensity
from pymc_laplace.graph.draws import named_draws, select_variables
from pymc_laplace.graph.memory import first_needed, require_memory
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.problem import make_problem
from pymc_laplace.inference import settings
from pymc_laplace.inference.diagnostics.weights import Evidence
from pymc_laplace.inference.laplace import Laplace, summarise
from pymc_laplace.inference.optimize.newton import NoMode
from pymc_laplace.inference.pipeline import infer
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample
from pymc_laplace.parallel import keep_freed_memory, single_threaded_blas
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
    keep_freed_memory()

    with np.errstate(all="ignore"), progress_bar(progressbar and not quiet) as progress:
        graph = ModelGraph(model, rng, space == "unconstrained", initvals, latent)
        first, count = first_needed(graph, variables), draws * chains
        require_memory(graph, variables, first, count)
        request = Request(count, rng, approximation, nu, first, target_accept, progress)
        build = partial(make_problem, graph, insist=approximation != "auto")
        effects = graph.extent(graph.hierarchy.effects)
        with single_threaded_blas() if graph.size - effects < _THREADED_ALGEBRA else nullcontext():
            posterior = infer(build, request)
        if isinstance(posterior, NoMode):
            raise describe.explain(posterior, graph)
        outcome, located, error = posterior
        sample = outcome.sample if isinstance(outcome, Failure) else outcome
        if isinstance(outcome, Failure):
            refusal = LaplaceError(
                describe.explain_sampling(outcome, graph, len(located.survey.modes))
            )
        if sample is None:
            raise refusal
        laplace = summarise(located, error, sample, effects)
        values = named_draws(graph, variables, sample.points, rng)

    inner = graph.size - located.outer.size
    integrated = [block.name for block in graph.blocks if block.at.start < inner]
    density = getattr(located.joint, "density", located.joint)
    assert isinstance(density, GraphDensity)
    attrs = {
        "approximation": approximation,
        "space": space,
        "hessian": density.hessian,
        "integrated": ", ".join(integrated + [rv.name for rv in graph.leaves]),
        **({"nu": float(nu)} if approximation == "student_t" else {}),
    }
    evidence = _evidence(graph, laplace, sample, approximation)
    fit = fit_group(laplace, sample, evidence, describe.labels(graph, effects), attrs)
    result = assemble(model, values, sample, chains, fit)
    result["posterior"].attrs["sampling_time"] = seconds = time.perf_counter() - started
    if isinstance(outcome, Failure):
        refusal.result = result
        raise refusal
    _report(laplace, sample, approximation, seconds, quiet)
    return result


def _evidence(graph: ModelGraph, laplace: Laplace, sample: Sample, approximation: str) -> Evidence:
    """Return the evidence under a prior of unit mass, or NaN where it is not known."""
    evidence = sample.evidence or Evidence()
    if approximation != "auto":
        evidence = Evidence(laplace.log_evidence, np.nan, "laplace")
    value = evidence.value - describe.log_prior_mass(graph)
    is_known = np.isfinite(value) and not evidence.error > settings.MOST_EVIDENCE_ERROR
    return evidence._replace(value=value) if is_known else Evidence()


def _report(
    laplace: Laplace, sample: Sample, approximation: str, seconds: float, quiet: bool
) -> None:
    error = f"{laplace.mean_error:.2f} sd in a mean and {laplace.sd_error:.0%} in an sd"
    if not quiet:
        modes = f" over {laplace.modes} modes" if laplace.modes > 1 else ""
        check = (
            f"R-hat {sample.r_hat:.3f}" if sample.r_hat > 0 else f"Pareto k {sample.pareto_k:.2f}"
        )
        _log.info(
            f"Laplace fit by {sample.method}{modes} in {seconds:.2f} s: effective sample size "
            f"{sample.ess:.0f}, {check}; the plain normal is off by {error}."
        )
    if approximation != "auto" and laplace.poor:
        message = (
            f"The Laplace approximation is poor here: it is off by about {error} "
            f"(Pareto k {sample.pareto_k:.2f}). approximation='auto' corrects it."
        )
    elif sample.ess < sample.points.shape[1] / 4:
        message = (
            f"Even NUTS mixes slowly here: the draws are worth {sample.ess:.0f} independent ones, "
            "so a mean may be off by more than 0.1 sd. Raise draws=, or reparameterise the model."
        )
    else:
        return
    warnings.warn(message, LaplaceWarning, stacklevel=4)
