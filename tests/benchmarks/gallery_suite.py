"""The default `laplace_fit` against nutpie, on the models in `tests/benchmarks/gallery.py`. They
were written apart from the inference, and first fitted after it was complete. No nutpie run samples
for more than 15 s here. A row meets its target if it is no slower than nutpie and is not outside
the limits: 0.1 sd in a mean, 10% in an sd and 0.25 sd in a 5% or 95% point, for every scalar of
every free variable, after taking off two of nutpie's own standard errors. Half-Cauchy variables,
which may have no sd, are judged by their logarithms. A first fit is made in a fresh process with
empty PyTensor and Numba caches, by the adaptation that won when they were warm.
"""

from tests.benchmarks.gallery import FIELDS_AND_PRODUCTS, LOOPS_AND_LIKELIHOODS
from tests.benchmarks.races import race_families
from tests.benchmarks.sampler import Cap

PACKAGES = ("nutpie",)
FAMILIES = {
    "loops and likelihoods": (LOOPS_AND_LIKELIHOODS, 10),
    "fields and products": (FIELDS_AND_PRODUCTS, 5),
}


def run(options):
    return race_families(FAMILIES, options, Cap(most=15), cold=("disease_map", "hsgp_counts"))
