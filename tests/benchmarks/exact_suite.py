"""The default fit of random models from `tests/exact/families.py`, whose posteriors are known by
quadrature. A fit's score is its worst error over its limit: 0.1 sd in a mean, 10% in an sd and
0.25 sd in a 5% or 95% point, or what 1,000 exact draws would give if that is more. A score above 1
is outside the limits. A fit that raises any error or is stopped counts as refused. The held-out
families were first run after the inference had been written. Seed `s` of a family is the generator
`np.random.default_rng([2000 + s, len(name)])`.
"""

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np

from tests.benchmarks import measure
from tests.benchmarks.report import Row
from tests.benchmarks.sampler import default_fit
from tests.exact.families import FAMILIES, HELD_OUT, worst_errors

PACKAGES = ()
EVERY = FAMILIES | HELD_OUT
WORKERS, MOST_REFUSED = 2, 0.01
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Trial:
    seed: int
    score: float = 0.0
    refusal: str = ""

    @property
    def is_outside(self):
        # Not "> 1", which a NaN would pass.
        return not self.score <= 1


def trial(name, seed, options):
    logging.disable(logging.WARNING)
    model, exact = EVERY[name](np.random.default_rng([2000 + seed, len(name)]))
    try:
        with options.deadline():
            _, fit = measure.timed(lambda: default_fit(model, cores=1))
    except (Exception, measure.Unfinished) as error:
        return Trial(seed, refusal=type(error).__name__)
    return Trial(seed, float(worst_errors(fit, exact).max()))


def family_row(name, trials):
    outside = [f"seed {t.seed} scored {t.score:.2f}" for t in trials if t.is_outside]
    refused = [f"seed {t.seed}: {t.refusal}" for t in trials if t.refusal]
    notes = [f"worst score {max(t.score for t in trials):.2f}", *outside, *refused]
    label = f"{name}{' (held out)' if name in HELD_OUT else ''}, {len(trials)} models"
    return Row(label, f"{len(outside)} outside, {len(refused)} refused", note="; ".join(notes))


def total_rows(label, trials):
    count = len(trials)
    outside, refused = sum(t.is_outside for t in trials), sum(bool(t.refusal) for t in trials)
    yield Row(
        f"**{label}: outside the limits**",
        f"{outside} of {count:,}",
        target="none",
        met=not outside,
        note=f"worst score {max(t.score for t in trials):.2f}",
    )
    yield Row(
        f"**{label}: refused**",
        f"{refused} of {count:,}",
        target=f"at most {MOST_REFUSED:.0%}",
        met=refused <= MOST_REFUSED * count,
    )


def run(options):
    names = options.chosen(EVERY if options.only else options.size(EVERY, list(FAMILIES)[:2]))
    spawn, results = multiprocessing.get_context("spawn"), {}
    with mock.patch.dict(os.environ, ONE_THREAD), ProcessPoolExecutor(WORKERS, spawn) as pool:
        jobs = {
            name: [
                pool.submit(trial, name, seed, options)
                for seed in range(options.size(25 if name in HELD_OUT else 38, 1))
            ]
            for name in names
        }
        for name in names:
            results[name] = [job.result() for job in jobs[name]]
            yield family_row(name, results[name])
    totals = {"Development families": FAMILIES, "Held-out families": HELD_OUT, "All": EVERY}
    for label, families in totals.items():
        if trials := [t for name in families for t in results.get(name, ())]:
            yield from total_rows(label, trials)
