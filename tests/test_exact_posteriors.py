"""A seeded slice of the random models that the `exact` benchmark runs in full."""

import numpy as np
import pytest
from oracles import fit

from tests.exact.families import FAMILIES, HELD_OUT, worst_errors

EVERY = FAMILIES | HELD_OUT


@pytest.mark.parametrize("name", EVERY)
def test_a_random_model_is_within_the_limits(name):
    model, exact = EVERY[name](np.random.default_rng([0, len(name)]))
    assert worst_errors(fit(model), exact).max() <= 1


def test_the_score_fails_draws_that_are_a_little_off():
    _, exact = FAMILIES["decay"](np.random.default_rng(0))
    draws = exact["shape"].draw((4000,), np.random.default_rng(1))
    assert exact["shape"].score(draws).max() < 1 < exact["shape"].score(draws + draws.std() / 5)[0]
