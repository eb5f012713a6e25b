"""The default fit of large latent fields to simulated data. Ours is the first fit in a fresh
process, and "peak" memory is all of that process's. The BYM2 is on a square lattice. Its ICAR part
is a Potential of neighbours' differences with a soft sum-to-zero constraint, because `pm.ICAR`
would hold a dense matrix of 800 MB. Each nutpie run is stopped at ten times our time, or 30 s if
that is sooner. The marginal GP has a Matérn kernel with three unknowns, and no peer.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
from scipy import signal

from tests.benchmarks import measure, simulate
from tests.benchmarks.cases import builds
from tests.benchmarks.gallery import bym2_counts
from tests.benchmarks.report import Row, describe_fit, duration, memory, within_memory
from tests.benchmarks.sampler import Cap, default_fit, run_nutpie

PACKAGES = ("nutpie",)
SPEED_UP, MOST_MEMORY = 10, 4e9


@builds
def bym2(side):
    area_map, areas = simulate.area_map(side, side), side**2
    structured = pm.Flat("structured", shape=areas)
    differences = structured[area_map.first] - structured[area_map.second]
    pm.Potential("neighbours", -0.5 * (differences**2).sum())
    pm.Potential("centred", pm.logp(pm.Normal.dist(0, 0.001 * areas), structured.sum()))
    bym2_counts(area_map, structured)


@builds
def volatility(steps):
    rng = np.random.default_rng(5)
    log_sd = signal.lfilter([0.08], [1, -0.99], rng.normal(size=steps))
    returns = 0.01 * np.exp(log_sd) * rng.standard_t(10, steps)
    step, start = pm.Exponential("step", 10), pm.Normal.dist(-4, 2)
    log_sd = pm.GaussianRandomWalk("log_sd", sigma=step, init_dist=start, shape=steps)
    pm.StudentT("returns", pm.Gamma("tails", 2, 0.1), sigma=pm.math.exp(log_sd), observed=returns)


@builds
def marginal_gp(points):
    rng = np.random.default_rng(6)
    x = rng.uniform(0, 20, points)
    y = np.sin(x) + 0.5 * np.cos(2.3 * x) + rng.normal(0, 0.4, points)
    height, reach = pm.HalfNormal("height", 2), pm.Gamma("reach", 2, 1)
    gp = pm.gp.Marginal(cov_func=height**2 * pm.gp.cov.Matern52(1, ls=reach))
    gp.marginal_likelihood("y", x[:, None], y, pm.HalfNormal("noise", 1))


def cost_of_fit(build, options):
    with options.deadline():
        return measure.cost(lambda: default_fit(build()), describe_fit, budget=0)


def field(name, build, options):
    cost, how = measure.in_fresh_process(cost_of_fit, build, options)
    row = within_memory(f"{name}: peak memory", cost.peak, MOST_MEMORY)
    yield replace(row, note=f"extra {memory(cost.extra)}; {duration(cost.seconds)}")
    run = run_nutpie(build, options, Cap(SPEED_UP).seconds(cost.seconds, options))
    yield run.row(f"{name}: time", cost.seconds, SPEED_UP, how)


def gp(options):
    points = options.size(600, 20)
    cost, how = measure.in_fresh_process(cost_of_fit, partial(marginal_gp, points), options)
    yield Row(f"marginal GP, {points} points", duration(cost.seconds), note=how)


def run(options):
    side, steps = options.size((100, 10_000), (5, 60))
    cases = {
        "bym2": partial(field, f"BYM2, {side**2:,} areas", partial(bym2, side)),
        "volatility": partial(field, f"volatility, {steps:,} steps", partial(volatility, steps)),
        "gp": gp,
    }
    return options.each(cases)
