"""Draws from the prior, on the coordinates of the fit."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_laplace.graph.draws import named_draws
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.prior import prior_points


def prior(model, **options):
    rng = np.random.default_rng(0)
    graph = ModelGraph(model, rng, **options)
    return named_draws(graph, model.free_RVs, prior_points(graph, 3000, rng), rng)


def follows(values, distribution):
    return stats.kstest(values, distribution.cdf).pvalue > 1e-3


FAMILIES = [
    (pm.Beta, (2, 3), stats.beta(2, 3)),
    (pm.Cauchy, (1, 2), stats.cauchy(1, 2)),
    (pm.Gamma, (2, 4), stats.gamma(2, scale=0.25)),
    (pm.Gumbel, (1, 2), stats.gumbel_r(1, 2)),
    (pm.HalfCauchy, (2,), stats.halfcauchy(0, 2)),
    (pm.HalfNormal, (2,), stats.halfnorm(0, 2)),
    (pm.InverseGamma, (3, 2), stats.invgamma(3, scale=2)),
    (pm.Uniform, (1, 4), stats.uniform(1, 3)),
    (pm.Wald, (1, 1), stats.invgauss(1)),
]


@pytest.mark.parametrize(("family", "parameters", "exact"), FAMILIES)
def test_draws_follow_their_distribution(family, parameters, exact):
    with pm.Model() as model:
        family("x", *parameters)
    assert follows(prior(model)["x"], exact)


@pytest.mark.parametrize("latent", [(), None])
def test_children_are_drawn_given_their_parents(latent):
    with pm.Model() as model:
        mu, scale = pm.Normal("mu", 100, 10), pm.LogNormal("scale")
        pm.Normal("y", pm.StudentT("z", 4, mu=mu, sigma=scale, shape=3), observed=np.zeros(3))
        pm.Dirichlet("shares", np.array([0.5, 1, 2]))
    draws = prior(model, latent=latent)
    assert follows((draws["z"][:, 0] - draws["mu"]) / draws["scale"], stats.t(4))
    assert follows(draws["shares"][:, 0], stats.beta(0.5, 3))


def test_ordered_variables_are_sorted():
    with pm.Model() as model:
        pm.Uniform(
            "u", shape=3, transform=pm.distributions.transforms.ordered, initval=[0.2, 0.4, 0.6]
        )
    assert follows(prior(model)["u"][:, 0], stats.beta(1, 3))


def test_what_cannot_be_drawn_is_nan_and_its_children_use_the_start():
    with pm.Model() as model:
        pm.Normal("child", pm.Flat("flat", initval=7.0))
        pm.Normal("sometimes", 0, pm.Normal("scale", 1))
    draws = prior(model)
    assert np.isnan(draws["flat"]).all()
    assert follows(draws["child"], stats.norm(7))
    assert (np.isnan(draws["sometimes"]) == (draws["scale"] < 0)).all()
