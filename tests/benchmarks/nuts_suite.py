"""The default `laplace_fit` against nutpie, on the hand-written models in
`tests/benchmarks/cases.py`. No nutpie run samples for more than 20 s here. The notes give the worst
difference from nutpie's draws over all scalars, in the mean (in posterior sd) and in the sd. Much
of it is Monte Carlo error, which both sides have.
"""

from tests.benchmarks.cases import CLASSIFICATION, GENERAL, HIERARCHICAL, spelt_out_logistic
from tests.benchmarks.races import race_families
from tests.benchmarks.sampler import Cap, race_nuts

PACKAGES = ("nutpie",)
FAMILIES = {
    "classification": (CLASSIFICATION, 10),
    "general": (GENERAL, 5),
    "hierarchical": (HIERARCHICAL, 10),
}
CAP = Cap(most=20)


def spelt_out(options):
    name = "`1 / (1 + exp(-eta))` as a Deterministic, 1,000 rows"
    yield race_nuts(name, spelt_out_logistic, options, 15, CAP)[1]


def run(options):
    return race_families(FAMILIES, options, CAP, judged=False, others={"spelt_out": spelt_out})
