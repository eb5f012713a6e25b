"""`approximation="normal"` against `pymc_extras.fit_laplace` at its defaults, for 4,000 draws of a
logistic regression with N(0, 2.5²) priors. Both fit the same model, from the builder or written by
hand with `pm.Data` and `pm.Bernoulli`. Each starts in a fresh process with empty PyTensor and Numba
caches, after `import pymc` and the import of the fitting package. Later fits build a new model on
new data; one large fit is made before the large ones are timed.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pymc as pm

from tests.benchmarks import measure, simulate
from tests.benchmarks.report import race

PACKAGES = ("pymc-extras",)


if not find_spec("pymc_extras"):
    raise ModuleNotFoundError(name="pymc_extras")


def by_builder(X, y):
    return import_module("pymc_laplace").logistic_model(X, y, prior_precision=2.5**-2)


def by_hand(X, y):
    with pm.Model() as model:
        intercept = pm.Normal("intercept", 0, 2.5)
        slopes = pm.Normal("slopes", 0, 2.5, shape=X.shape[1])
        pm.Bernoulli("y", logit_p=intercept + pm.Data("X", X) @ slopes, observed=y)
    return model


# Each is imported only in its own process, or pymc-extras would load our libraries for us.
def ours():
    return partial(import_module("pymc_laplace").laplace_fit, approximation="normal", quiet=True)


def theirs():
    return partial(import_module("pymc_extras").fit_laplace, draws=4000, progressbar=False)


def stages(options):
    """Yield each stage's name, shape, untimed and timed fits, and target."""
    yield "first fit, empty cache", (1000, 10), 0, 1, 10
    yield "again, on new data", (1000, 10), 0, options.size(5, 1), 5
    yield "warm", options.size((100_000, 50), (2000, 10)), 1, options.size(2, 1), 10


def time_stages(load, build, options):
    fit, seeds, medians = load(), iter(range(100)), []
    for _, shape, untimed, repeats, _ in stages(options):
        times = []
        for _ in range(untimed + repeats):
            data = simulate.dense(*shape, seed=next(seeds))
            times.append(measure.timed(lambda data=data: fit(model=build(*data)))[0])
        medians.append(np.median(times[untimed:]))
    return medians


def compare(name, build, options):
    times = [measure.with_empty_caches(time_stages, fit, build, options) for fit in (ours, theirs)]
    for (stage, shape, *_, target), mine, peer in zip(stages(options), *times, strict=True):
        yield race(f"{name}, {shape[0]:,} × {shape[1]}, {stage}", mine, "pymc-extras", peer, target)


def run(options):
    builds = {"builder": by_builder, "hand-written": by_hand}
    return options.each({name: partial(compare, name, build) for name, build in builds.items()})
