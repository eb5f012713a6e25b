"""A whole posterior, by `approximation="normal"` unless stated, against other libraries' point
estimates. Dense columns are standard normal, with a correlation of 0.7 between neighbours. Priors
are flat, so that all seek the same mode; the wide case has a N(0, 1) prior and no intercept. Each
peer's time is that of its fastest solver (for glum, its default) at the loosest tolerance that puts
every coefficient within 0.05 posterior sd of our mode. Ours runs in a fresh process: "peak" memory
is all of it, data included, and "extra" is what the first call adds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import pymc_laplace as pml
from tests.benchmarks import measure, simulate
from tests.benchmarks import point_estimates as peers
from tests.benchmarks.report import describe_fit, growth, memory, race, within_memory

PACKAGES = ("scikit-learn", "glum", "statsmodels")
FLAT_LOGISTIC = partial(pml.logistic_model, prior_precision=0)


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
        """Return the cost of a fit, and its mode, sds and method."""
        return measure.in_fresh_process(self._fit, approximation, options.size(5, 0))

    def _fit(self, approximation, budget):
        def summarise(idata):
            sd = np.sqrt(np.diag(idata["fit"]["covariance_matrix"]))
            return idata["fit"]["mean_vector"].to_numpy(), sd, describe_fit(idata)

        X, y = self.data()
        settings = {"approximation": approximation, "random_seed": 0, "quiet": True}
        return measure.cost(
            lambda: pml.laplace_fit(self.build(X, y), **settings), summarise, budget
        )

    def race(self, fit, solvers, options, target=None):
        cost, (mode, sd, _) = fit
        peer = peers.fastest(solvers, mode, sd, options)
        note = f"modes differ by {peer.distance:.2g} sd"
        row = race(str(self), cost.seconds, peer.name, peer.seconds, target, note)
        return row if peer.agrees else replace(row, met=False, note=f"not comparable: {note}")

    def corrected(self, normal, options, most=None):
        cost, (*_, how) = self.fit(options, "auto")
        row = growth(f'{self}, "auto"', cost.seconds, '"normal"', normal.seconds, most)
        return replace(row, note=how)


def logistic(options):
    problem = Problem("logistic", options.size((1_000_000, 100), (5000, 5)))
    cost, _ = fit = problem.fit(options)
    yield problem.corrected(cost, options, most=2)
    X, y = problem.data()
    yield growth(f"{problem}: extra memory", cost.extra, "X", X.nbytes, 0.5, memory)
    yield growth(f"{problem}: floor", cost.seconds, "one XᵀX", options.time(lambda: X.T @ X)[0])
    for solvers in (peers.scikit_learn, peers.glum):
        yield problem.race(fit, solvers(X, y), options, target=2)


def probit(options):
    problem = Problem(
        "probit",
        options.size((1_000_000, 100), (5000, 5)),
        partial(simulate.dense, link="probit"),
        partial(pml.probit_model, prior_precision=0),
    )
    fit = problem.fit(options)
    yield problem.race(fit, peers.statsmodels("Probit", *problem.data()), options, target=2)


def softmax(options):
    problem = Problem(
        "10-class softmax",
        options.size((200_000, 50), (3000, 3)),
        partial(simulate.dense, classes=10),
        partial(pml.softmax_model, prior_precision=0),
    )
    fit, (X, y) = problem.fit(options), problem.data()
    solvers = peers.scikit_learn(X, y) | peers.statsmodels("MNLogit", X, y)
    yield problem.race(fit, solvers, options, target=2)


def sparse(options):
    shape = options.size((1_000_000, 2000), (20_000, 50))
    problem = Problem("1% filled", shape, simulate.one_percent_filled)
    cost, _ = fit = problem.fit(options)
    row = within_memory(f"{problem}: peak memory", cost.peak, 2e9)
    yield replace(row, note=f"extra {memory(cost.extra)}")
    yield problem.race(fit, peers.glum(*problem.data()), options)


def wide(options):
    build = partial(pml.logistic_model, prior_precision=1, intercept=False)
    problem = Problem("wide", options.size((200, 3000), (20, 40)), build=build)
    cost, _ = fit = problem.fit(options)
    solvers = peers.scikit_learn(*problem.data(), ["lbfgs"], alpha=1, fit_intercept=False)
    row = problem.race(fit, solvers, options)
    yield replace(row, note=f"{row.note}; peak {memory(cost.peak)}")
    yield problem.corrected(cost, options)


def run(options):
    cases = (logistic, probit, softmax, sparse, wide)
    return options.each({case.__name__: case for case in cases})
