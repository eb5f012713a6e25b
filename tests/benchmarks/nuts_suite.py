"""The default `laplace_fit` against `pm.sample` with nutpie (4 × 1,000 draws after as many tuning
steps, two cores, no convergence checks), on the hand-written models in `tests/benchmarks/cases.py`.
Each has fitted the model once before it is timed, so that compile caches are warm. The notes give
the worst difference from that nutpie run over all scalars, in the mean (in posterior sd) and in the
sd. Much of it is Monte Carlo error, which both sides have.
"""

from functools import partial
from statistics import geometric_mean

from tests.benchmarks.cases import CLASSIFICATION, GENERAL, HIERARCHICAL
from tests.benchmarks.report import Row, speed_up
from tests.benchmarks.sampler import race_nuts

PACKAGES = ("nutpie",)
FAMILIES = {
    "classification": (CLASSIFICATION, 10),
    "general": (GENERAL, 5),
    "hierarchical": (HIERARCHICAL, 3),
}


def run(options):
    ratios = {}

    def compare(name, build, options):
        ratios[name], row = race_nuts(name, build, options, target=1)
        yield row

    cases = {}
    for builds, _ in FAMILIES.values():
        # Real data cannot be made tiny, so a quick run takes the first of each family.
        names = list(builds)[: None if options.only else options.size(None, 1)]
        cases |= {name: partial(compare, name, builds[name]) for name in names}
    yield from options.each(cases)
    for family, (builds, target) in FAMILIES.items():
        if found := [ratios[name] for name in builds if name in ratios]:
            yield Row(
                f"**Geometric mean, {family}**",
                **speed_up(geometric_mean(found), target if len(found) == len(builds) else None),
                note=f"{len(found)} of {len(builds)} cases",
            )
