"""Simulation-based calibration. Each of 1,000 simulations draws three coefficients from their
N(0, 2²) prior and 25 logistic outcomes from them, fits the model, and ranks the truth among the
draws. If the fits are right, the ranks are uniform. They are tested by χ² in ten bins, for each
coefficient, for their norm and for the log-likelihood. The p-value is the least of the five, times
five (Bonferroni). The plain normal, which has no target, gets the first 300 simulations.
"""

from functools import partial

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_laplace as pml
from tests.benchmarks import measure, simulate
from tests.benchmarks.cases import with_ones
from tests.benchmarks.report import Row, duration

PACKAGES = ()
ROWS, PRIOR_SD, BINS, LEVEL = 25, 2.0, 10, 0.01
QUANTITIES = ("intercept", "first slope", "second slope", "norm", "log-likelihood")


def quantities(beta, X, y):
    log_likelihood = special.log_expit((beta @ X.T) * (2 * y - 1)).sum(axis=1)
    return np.column_stack([beta, np.linalg.norm(beta, axis=1), log_likelihood])


def ranks_of_truth(approximation, seed):
    rng = np.random.default_rng([seed, 1])
    X = with_ones(simulate.dense(ROWS, 2, seed=seed)[0])
    truth = rng.normal(0, PRIOR_SD, (1, 3))
    y = simulate.outcomes(rng, X @ truth.T)
    # By hand, because the builders refuse the simulations that have one class.
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, PRIOR_SD, shape=3), observed=y)
        idata = pml.laplace_fit(approximation=approximation, random_seed=rng, quiet=True)
    draws = idata["posterior"]["beta"].to_numpy().reshape(-1, 3)
    return (quantities(draws, X, y) < quantities(truth, X, y)).mean(axis=0)


def calibrate(approximation, options):
    count = options.size(1000 if approximation == "auto" else 300, 20)
    seconds, ranks = measure.timed(
        lambda: np.array([ranks_of_truth(approximation, seed) for seed in range(count)])
    )
    p_values = [stats.chisquare(np.histogram(r, BINS, (0, 1))[0]).pvalue for r in ranks.T]
    p = min(1.0, len(p_values) * min(p_values))
    covered = (np.abs(ranks[:, :3] - 0.5) < 0.45).mean()
    yield Row(
        f'"{approximation}", {count:,} simulations',
        f"p = {p:.2g}",
        **({"target": f"p > {LEVEL}", "met": p > LEVEL} if approximation == "auto" else {}),
        note=f"least uniform: {QUANTITIES[np.argmin(p_values)]}; 90% intervals cover "
        f"{covered:.1%}; {duration(seconds / count)} a fit",
    )


def run(options):
    return options.each({name: partial(calibrate, name) for name in ("auto", "normal")})
