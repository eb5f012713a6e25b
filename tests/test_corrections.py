"""The corrections for costly, wide and heavy-tailed targets, against quadrature."""

import numpy as np
import pymc as pm
import pytest
from oracles import assert_close_to_posterior, assert_matches_grid, fit, flat
from scipy import sparse, special, stats

import pymc_laplace as pml
from pymc_laplace.graph.gram import grams


@pytest.mark.parametrize("intercept", [0.0, -2.5])
def test_small_errors_in_thousands_of_effects_do_not_add_up_in_their_scale(intercept):
    rng, groups, trials = np.random.default_rng(0), 3000, 25
    hits = rng.binomial(trials, special.expit(rng.normal(intercept, 0.9, groups)))
    with pm.Model() as model:
        mean, scale = pm.Flat("mean"), pm.HalfFlat("scale")
        effects = pm.Normal("effects", 0, scale, shape=groups)
        pm.Binomial("hits", trials, logit_p=mean + effects[np.arange(groups)], observed=hits)
    result = fit(model)
    assert result.fit.attrs["method"] == "skewed normal"

    means = np.linspace(intercept - 0.2, intercept + 0.2, 81)[:, None, None]
    scales, eta = np.linspace(0.75, 1.05, 81)[:, None], np.linspace(-10, 8, 361)
    likelihoods = stats.binom.pmf(np.arange(trials + 1), trials, special.expit(eta)[:, None])
    marginals = stats.norm.pdf(eta, means, scales) @ likelihoods
    log_density = np.log(marginals) @ np.bincount(hits, minlength=trials + 1)
    assert_matches_grid(flat(result, "mean"), means[..., 0], log_density)
    assert_matches_grid(flat(result, "scale"), scales.T, log_density)


@pytest.mark.parametrize("events", [3, 12])
def test_a_rare_column_in_long_data_keeps_its_skew(events):
    rows, rare = 60_000, 150
    x = np.arange(rows) < rare
    y = np.where(x, np.arange(rows) < events, np.arange(rows) % 4 == 0)
    noise = np.random.default_rng(0).normal(size=(rows, 14)) * ~x[:, None]
    model = pml.logistic_model(np.c_[x, ~x, noise], y, intercept=False, prior_precision=0)
    # Under a flat prior on its logit, the rare rows' probability is Beta(events, rare - events).
    grid = np.linspace(-12, 2, 5000)
    log_density = events * grid - rare * np.logaddexp(0, grid)
    assert_matches_grid(flat(fit(model), "beta")[:, 0], grid, log_density)


@pytest.mark.parametrize("nu", [1, 3])
def test_separation_under_a_student_t_prior_keeps_its_power_law_tail(nu):
    x = np.array([-2, -1.5, -1, -0.3, 0.2, 0.9, 1.4, 2])
    model = pml.logistic_model(x, x > 0, prior=pm.StudentT.dist(nu, sigma=2.5))
    grid = np.sinh(np.linspace(-10, 10, 600))
    prior = stats.t.pdf(grid / 2.5, nu) * np.hypot(1, grid)
    likelihood = special.expit(np.sign(x) * (grid[:, None, None] + grid[:, None] * x)).prod(axis=2)
    mass = prior * (prior @ likelihood)
    ends = np.interp([0.5, 0.95, 0.99], (np.cumsum(mass) - mass / 2) / mass.sum(), grid)
    beyond = (flat(fit(model), "beta")[:, 1:] > ends).mean(axis=0)
    # Four binomial standard errors at 2,000 effective draws.
    assert (np.abs(beyond - [0.5, 0.05, 0.01]) < [0.045, 0.02, 0.009]).all()


def test_a_plateau_beyond_a_normal_bulk_is_found():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 10)
        pm.Potential("bulk", pm.math.logaddexp(-(x**2) / 2, -8.0))
    grid = np.linspace(-60, 60, 12001)
    log_density = np.logaddexp(-(grid**2) / 2, -8) - grid**2 / 200
    assert_matches_grid(flat(fit(model, draws=20_000), "x"), grid, log_density)


def test_a_norm_has_its_curvature_at_zero():
    with pm.Model() as model:
        x = pm.Flat("x", shape=2)
        pm.Potential("bowl", -2 * pm.math.abs(x) ** 2)
    np.testing.assert_allclose(fit(model, "normal").fit.covariance_matrix, np.eye(2) / 4)


def test_a_wide_model_has_the_evidence_of_its_one_row():
    x = np.random.default_rng(0).normal(size=40)
    with pm.Model() as model:
        eta = np.vstack([x, x, x]) @ pm.Normal("beta", 0, 0.5, shape=40)
        pm.Bernoulli("y", logit_p=eta, observed=[1, 1, 1])
    result = fit(model)
    grid = np.linspace(-30, 30, 6001)
    density = stats.norm.pdf(grid, 0, 0.5 * np.linalg.norm(x)) * special.expit(grid) ** 3
    assert abs(result.fit.log_evidence - np.log(density.sum() * 0.01)) < 0.05
    assert_matches_grid(flat(result, "beta") @ x, grid, np.log(density))
    across = np.r_[x[1], -x[0], np.zeros(38)]
    assert_close_to_posterior(flat(result, "beta") @ across, 0, 0.5 * np.linalg.norm(across))


@pytest.mark.parametrize("columns", [1, 2, 7, 8])
@pytest.mark.parametrize("count", [1, 15])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_weighted_products_are_the_plain_ones(columns, count, layout):
    rng = np.random.default_rng(columns)
    X, weights = rng.normal(size=(9000, columns)), rng.normal(size=(count, 9000))
    design = layout(X)
    for signed in (weights, np.abs(weights), -np.abs(weights)):
        expected = np.einsum("ni,wn,nj->wij", X, signed, X)
        np.testing.assert_allclose(grams(design, signed, design), expected, atol=1e-9)
