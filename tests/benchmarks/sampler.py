"""NUTS by nutpie, as a peer: the quicker of its two adaptations, under a time cap."""

from dataclasses import dataclass, replace

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import xarray as xr

import pymc_laplace as pml
from tests.benchmarks import measure
from tests.benchmarks.report import describe_fit, race

ADAPTATIONS = ("diag", "low_rank")
CHAINS, CORES, EFFECTIVE_DRAWS = 4, 2, 1000


@dataclass(frozen=True)
class Cap:
    """A peer may sample for a multiple of our time, kept between two numbers of seconds."""

    multiple: float = 15
    least: float = 8
    most: float = 30

    def seconds(self, ours, options):
        return min(max(self.multiple * ours, self.least), options.peer_seconds or self.most)


USUAL_CAP = Cap()


@dataclass(frozen=True)
class Run:
    adaptation: str
    sampling: float  # seconds, scaled to 1,000 effective draws; a lower bound if stopped
    compiling: float = 0.0
    stopped: bool = False
    note: str = ""
    #: The draws of whichever finished run had the larger ESS, and that ESS.
    reference: xr.DataTree | None = None
    ess: float = 0.0

    @property
    def seconds(self):
        return self.compiling + self.sampling

    def row(self, name, ours, target, note=""):
        notes = "; ".join(filter(None, [note, self.note]))
        peer = "nutpie" if self.stopped else f"nutpie {self.adaptation}"
        return race(name, ours, peer, self.seconds, target, notes, self.stopped)


def nuts(model, draws=1000):
    return pm.sample(
        draws,
        tune=draws,
        chains=CHAINS,
        cores=CORES,
        model=model,
        nuts_sampler="nutpie",
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )


def default_fit(model, **settings):
    return pml.laplace_fit(model, random_seed=0, quiet=True, **settings)


def _compile(build):
    model = build()
    return nutpie.compile_pymc_model(model), [rv.name for rv in model.free_RVs]


def _sample(compiled, draws, timeout, **settings):
    """Return what `pm.sample` would draw, or None if time ran out, and the steps that were made."""
    steps = [0]
    sampler = nutpie.sample(
        compiled,
        draws=draws,
        tune=draws,
        chains=CHAINS,
        cores=CORES,
        seed=0,
        save_warmup=False,
        progress_bar=False,
        progress_callback=lambda chains: steps.append(sum(c.finished_draws for c in chains)),
        blocking=False,
        **settings,
    )
    try:
        return sampler.wait(timeout=timeout), max(steps)
    except TimeoutError:
        made = max(steps)
        sampler.cancel()
        return None, made


def _run(compiled, free, adaptation, draws, timeout):
    seconds, (trace, steps) = measure.timed(
        lambda: _sample(compiled, draws, timeout, adaptation=adaptation)
    )
    if trace is None:
        note = f"{adaptation} was stopped at step {steps:,} of {2 * CHAINS * draws:,}"
        return Run(adaptation, timeout, stopped=True, note=note)
    sizes = az.ess(trace["posterior"].to_dataset()[free], method="bulk")
    ess = float(np.nanmin(np.concatenate([np.ravel(sizes[name]) for name in free])))
    scale = max(1, EFFECTIVE_DRAWS / ess)
    note = f"{adaptation} sampled for {seconds:.3g} s to an ESS of {ess:,.0f}" if scale > 1 else ""
    return Run(adaptation, scale * seconds, note=note, reference=trace, ess=ess)


def run_nutpie(build, options, timeout, adaptations=ADAPTATIONS, warm=True):
    """Return the quickest run. Each samples for `timeout` at most, and not once it cannot win."""
    if warm and not options.quick:
        measure.timed(lambda: _sample(_compile(build)[0], 5, None, maxdepth=2))
    compiling, (compiled, free) = measure.timed(lambda: _compile(build))
    runs = []
    for adaptation in adaptations:
        limit = min([timeout, *(run.sampling for run in runs)])
        runs.append(_run(compiled, free, adaptation, options.size(1000, 100), limit))
    # A run that was stopped at another's time has lost to it.
    best = min(runs, key=lambda run: (run.sampling, run.stopped))
    surest = max(runs, key=lambda run: run.ess)
    note = ", ".join(run.note for run in runs if run.note) if best.stopped else best.note
    return replace(best, compiling=compiling, note=note, reference=surest.reference, ess=surest.ess)


def time_nuts(build, options):
    """Return nutpie's seconds and draws, with no cap."""
    run = run_nutpie(build, options, timeout=24 * 3600)
    return run.seconds, run.reference


def time_ours(build, options):
    """Return the seconds and result of a default fit that follows an untimed one."""
    with options.deadline():
        measure.timed(lambda: default_fit(build()))
    return options.time(lambda: default_fit(build()), budget=0.5)


def race_both(build, options, cap=USUAL_CAP):
    """Return our seconds, our fit and nutpie's run."""
    ours, fit = time_ours(build, options)
    return ours, fit, run_nutpie(build, options, cap.seconds(ours, options))


def race_nuts(name, build, options, target, cap=USUAL_CAP):
    """Return the speed-up of the default fit, and a row that also says how well the two agree."""
    ours, fit, run = race_both(build, options, cap)
    return run.seconds / ours, run.row(name, ours, target, agreement(fit, run.reference))


def _first_fit(build, options):
    with options.deadline():
        return measure.timed(lambda: default_fit(build()))[0]


def _first_run(build, options, timeout, adaptation):
    return replace(run_nutpie(build, options, timeout, [adaptation], warm=False), reference=None)


def race_first_fits(name, build, options, adaptation="diag", cap=USUAL_CAP):
    """Return a row for each side's first fit in a fresh process. `build` must be picklable."""
    ours = measure.with_empty_caches(_first_fit, build, options)
    timeout = cap.seconds(ours, options)
    run = measure.with_empty_caches(_first_run, build, options, timeout, adaptation)
    return run.row(f"{name}, first fit, empty caches", ours, target=1)


def agreement(fit, reference, peer="nutpie"):
    if reference is None:
        return describe_fit(fit)
    errors = pml.compare_posteriors({"ours": fit}, reference)
    note = (
        f"mean {errors['mean_error'].abs().max():.2f} sd "
        f"({peer}'s MCSE {errors['mcse_mean'].max():.2f}), "
        f"sd {(errors['sd_ratio'] - 1).abs().max():.0%}; {describe_fit(fit)}"
    )
    if divergences := int(reference["sample_stats"]["diverging"].sum()):
        note += f"; {peer} had {divergences} divergences"
    return note
