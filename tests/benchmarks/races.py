"""Races of any models against nutpie, with a verdict on accuracy and a mean for each family."""

from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import arviz as az
import numpy as np
import pymc as pm

from tests.benchmarks.report import Row, describe_fit, speed_up
from tests.benchmarks.sampler import USUAL_CAP, agreement, race_both, race_first_fits
from tests.benchmarks.suite import Options
from tests.exact.grids import LIMITS

DRAWS = ("chain", "draw")


def excess_errors(fit, reference, model):
    """Return the worst errors of a mean, an sd and a tail, in sds, less two standard errors."""
    names = [rv.name for rv in model.free_RVs]
    # These may have no sd.
    heavy = [rv.name for rv in model.free_RVs if isinstance(rv.owner.op, pm.HalfCauchy)]
    ours, theirs = (
        draws[names].assign({name: np.log(draws[name]) for name in heavy})
        for draws in (fit["posterior"].to_dataset(), reference["posterior"].to_dataset())
    )
    sd = theirs.std(DRAWS)

    def worst(statistic, **method):
        errors, noise = (statistic(ours), statistic(theirs)), az.mcse(theirs, **method)
        # By position, because the two may label a dimension differently.
        excess = [
            (np.abs(errors[0][n].values - errors[1][n].values) - 2 * noise[n].values) / sd[n].values
            for n in names
        ]
        return max(0, np.nanmax(np.concatenate([np.ravel(each) for each in excess])))

    tails = (
        worst(lambda x, p=p: x.quantile(p, DRAWS), method="quantile", prob=p) for p in (0.05, 0.95)
    )
    mean = worst(lambda x: x.mean(DRAWS), method="mean")
    return np.array([mean, worst(lambda x: x.std(DRAWS), method="sd"), max(tails)])


def judge(fit, run, model):
    """Return whether a fit is within the limits, or None if that is not known, and a note."""
    if run.reference is None:
        return None, f"accuracy not judged; {describe_fit(fit)}"
    mean, sd, tails = errors = excess_errors(fit, run.reference, model)
    within = bool((errors <= LIMITS).all())
    divergences = int(run.reference["sample_stats"]["diverging"].sum())
    return within, (
        f"{'within' if within else '**outside**'} the limits: mean {mean:.2f} sd, sd {sd:.0%}, "
        f"tails {tails:.2f} sd; {describe_fit(fit)}; nutpie's ESS {run.ess:,.0f}"
        + (f", with {divergences} divergences" if divergences else "")
    )


def mean_row(label, ratios, count, target):
    """Summarise pairs of a speed-up and whether it is a lower bound, out of `count` cases."""
    bounds = sum(is_bound for _, is_bound in ratios)
    mean = geometric_mean(ratio for ratio, _ in ratios)
    note = f"{len(ratios)} of {count} cases" + (f", {bounds} as lower bounds" if bounds else "")
    row = Row(f"**{label}**", **speed_up(mean, target, bool(bounds)), note=note)
    # A case that failed must not raise the mean by its absence.
    return replace(row, met=False) if target and len(ratios) < count else row


def race_families(families, options, cap=USUAL_CAP, judged=True, cold=(), others=None):
    """Yield a row for each model, which must not be slower than nutpie, and one for each family.

    `families` maps a label to model builders by name and the target of their geometric mean. The
    models named in `cold` also race with empty caches. `others` are more cases for `Options.each`.
    """
    ratios = {}

    def compare(name, build, options):
        ours, fit, run = race_both(build, options, cap)
        ratios[name] = run.seconds / ours, run.stopped
        within, note = judge(fit, run, build()) if judged else (None, agreement(fit, run.reference))
        row = run.row(name, ours, 1, note)
        yield replace(row, met=False) if within is False else row
        if name in cold:
            yield race_first_fits(name, build, options, run.adaptation, cap)

    cases = {}
    for builds, _ in families.values():
        # The models cannot be made tiny, so a quick run takes the first of each family.
        names = list(builds)[: None if options.only else options.size(None, 1)]
        cases |= {name: partial(compare, name, builds[name]) for name in names}
    yield from options.each(cases | (others or {}))
    for family, (builds, target) in families.items():
        if found := [ratios[name] for name in builds if name in ratios]:
            goal = None if options.only or options.quick else target
            yield mean_row(f"Geometric mean, {family}", found, len(builds), goal)


def race_models(builds, options=None, target=None, **settings):
    """Yield the rows for one dict of functions that each return a model."""
    return race_families({"all": (builds, target)}, options or Options(), **settings)
