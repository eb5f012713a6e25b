import numpy as np
import pytest
from scipy import stats

from pymc_laplace.truncated import truncated_normal

BOUNDS = [(-np.inf, np.inf), (0, np.inf), (-1, 2), (80, np.inf), (-np.inf, -80), (60, 60.01)]


@pytest.mark.parametrize(("lower", "upper"), BOUNDS)
def test_draws_follow_scipys_distribution(lower, upper):
    draws = truncated_normal(np.random.default_rng(0), np.ones(5000), 2.0, lower, upper)
    exact = stats.truncnorm((lower - 1) / 2, (upper - 1) / 2, loc=1, scale=2)
    assert stats.kstest(draws, exact.cdf).pvalue > 0.01


def test_every_broadcast_element_gets_its_own_draw():
    draws = truncated_normal(np.random.default_rng(0), 0, [[1], [2]], 0, np.full(3, np.inf))
    assert draws.shape == (2, 3)
    assert len(np.unique(draws / [[1], [2]])) == 6
