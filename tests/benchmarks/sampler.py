"""NUTS by nutpie, as a peer."""

import pymc as pm

import pymc_laplace as pml
from tests.benchmarks import measure
from tests.benchmarks.report import describe_fit, race


def nuts(model, draws=1000):
    return pm.sample(
        draws,
        tune=draws,
        chains=4,
        cores=2,
        model=model,
        nuts_sampler="nutpie",
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )


def default_fit(model):
    return pml.laplace_fit(model, random_seed=0, quiet=True)


def time_nuts(build, options):
    """Return the seconds and result of a run whose compile cache a very short one has filled."""
    if not options.quick:
        measure.timed(lambda: nuts(build(), 5))
    return options.time(lambda: nuts(build(), options.size(1000, 100)))


def race_nuts(name, build, options, target):
    """Return the speed-up of the default fit, and a row that also says how well the two agree."""
    measure.timed(lambda: default_fit(build()))
    ours, fit = options.time(lambda: default_fit(build()))
    theirs, reference = time_nuts(build, options)
    return theirs / ours, race(name, ours, "nutpie", theirs, target, agreement(fit, reference))


def agreement(fit, reference, peer="nutpie"):
    errors = pml.compare_posteriors({"ours": fit}, reference)
    note = (
        f"mean {errors['mean_error'].abs().max():.2f} sd "
        f"({peer}'s MCSE {errors['mcse_mean'].max():.2f}), "
        f"sd {(errors['sd_ratio'] - 1).abs().max():.0%}; {describe_fit(fit)}"
    )
    if divergences := int(reference["sample_stats"]["diverging"].sum()):
        note += f"; {peer} had {divergences} divergences"
    return note
