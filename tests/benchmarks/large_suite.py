"""A whole posterior, by `approximation="normal"` unless stated, against other libraries' point
estimates. Dense columns are standard normal, with a correlation of 0.7 between neighbours. Priors
are flat, so that all seek the same mode; the wide cases have a N(0, 1) prior and no intercept. Each
peer's time is that of its fastest solver (for glum, its default) at the loosest tolerance that puts
every coefficient within 0.05 posterior sd of our mode. Ours runs in a fresh process: "peak" memory
is all of it, data included, and "extra" is what the first call adds. The normals that a wide fit is
set against are 4,000 for each column, from NumPy's default generator.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import pymc_laplace as pml
from tests.benchmarks import measure, simulate
from tests.benchmarks import point_estimates as peers
from tests.benchmarks.report import Row, describe_fit, duration, growth, memory, race, within_memory
from tests.benchmarks.sampler import default_fit

PACKAGES = ("scikit-learn", "glum", "statsmodels")
FLAT_LOGISTIC = partial(pml.logistic_model, prior_precision=0)
RIDGE_LOGISTIC = partial(pml.logistic_model, prior_precision=1, intercept=False)


@dataclass(frozen=True)
class Problem:
    kind: str
    shape: tuple[int, int]
    simulate: Callable = simulate.dense
    build: Callable = FLAT_LOGISTIC

    def __str__(self):
        return f"{self.kind} {self.shape[0]:,} × {self.shape[1]:,}"

    def data(self):
        return self.simulate(*self.shape)

    def fit(self, options, approximation="normal"):
        """Return the cost of a fit, and its mode and sds or, for "auto", its method."""
        return measure.in_fresh_process(self._fit, approximation, options)

    def _fit(self, approximation, options):
        def summarise(idata):
            if approximation == "auto":
                return describe_fit(idata)
            sd = np.sqrt(np.diag(idata["fit"]["covariance_matrix"]))
            return idata["fit"]["mean_vector"].to_numpy(), sd

        X, y = self.data()
        with options.deadline():
            return measure.cost(
                lambda: default_fit(self.build(X, y), approximation=approximation),
                summarise,
                options.size(2, 0),
            )

    def race(self, fit, solvers, options, target=None, default=None):
        """Yield a row for the normal's fit, and one for the `default` fit if that is given."""
        cost, (mode, sd) = fit
        peer = peers.fastest(solvers, mode, sd, options)
        note = f"modes differ by {peer.distance:.2g} sd"
        rows = [race(str(self), cost.seconds, peer.name, peer.seconds, target, note)]
        if default:
            cost, how = default
            rows.append(race(f'{self}, "auto"', cost.seconds, peer.name, peer.seconds, target, how))
        for row in rows:
            yield row if peer.agrees else replace(row, met=False, note=f"not comparable: {note}")


def logistic(options):
    problem = Problem("logistic", options.size((1_000_000, 100), (5000, 5)))
    cost, _ = fit = problem.fit(options)
    default, how = problem.fit(options, "auto")
    name = f'{problem}, "auto"'
    yield replace(growth(name, default.seconds, '"normal"', cost.seconds, 2), note=how)
    X, y = problem.data()
    yield growth(f"{name}: floor", default.seconds, "one XᵀX", options.time(lambda: X.T @ X)[0], 4)
    yield growth(f"{problem}: extra memory", cost.extra, "X", X.nbytes, 0.5, memory)
    for solvers in (peers.scikit_learn, peers.glum):
        yield from problem.race(fit, solvers(X, y), options, target=2)


def probit(options):
    problem = Problem(
        "probit",
        options.size((1_000_000, 100), (5000, 5)),
        partial(simulate.dense, link="probit"),
        partial(pml.probit_model, prior_precision=0),
    )
    fit = problem.fit(options)
    yield from problem.race(fit, peers.statsmodels("Probit", *problem.data()), options, target=2)


def softmax(options):
    problem = Problem(
        "10-class softmax",
        options.size((200_000, 50), (3000, 3)),
        partial(simulate.dense, classes=10),
        partial(pml.softmax_model, prior_precision=0),
    )
    fit, (X, y) = problem.fit(options), problem.data()
    solvers = peers.scikit_learn(X, y) | peers.statsmodels("MNLogit", X, y)
    yield from problem.race(fit, solvers, options, 2, problem.fit(options, "auto"))


def sparse(options):
    shape = options.size((1_000_000, 2000), (20_000, 50))
    problem = Problem("1% filled", shape, simulate.one_percent_filled)
    cost, _ = fit = problem.fit(options)
    row = within_memory(f"{problem}: peak memory", cost.peak, 2e9)
    yield replace(row, note=f"extra {memory(cost.extra)}")
    yield from problem.race(fit, peers.glum(*problem.data()), options)


def wide(options):
    problem = Problem("wide", options.size((200, 3000), (20, 40)), build=RIDGE_LOGISTIC)
    cost, how = problem.fit(options, "auto")
    rng = np.random.default_rng(0)
    floor, _ = options.time(lambda: rng.standard_normal((4000, problem.shape[1])))
    row = growth(f'{problem}, "auto"', cost.seconds, "as many normals", floor, 10)
    yield replace(row, note=f"{how}; peak {memory(cost.peak)}")


def wider(options):
    problem = Problem("wide", options.size((200, 20_000), (20, 80)), build=RIDGE_LOGISTIC)
    cost, how = problem.fit(options, "auto")
    note = f"{how}; peak {memory(cost.peak)}"
    yield Row(f'{problem}, "auto"', duration(cost.seconds), target="fits", met=True, note=note)


def run(options):
    cases = (logistic, probit, softmax, sparse, wide, wider)
    return options.each({case.__name__: case for case in cases})
