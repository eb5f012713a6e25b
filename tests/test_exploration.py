"""Modes, ridges, tails and walls are found on every route, and refusals give the true cause."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import (
    assert_close_to_posterior,
    assert_matches_distribution,
    assert_matches_grid,
    fit,
    flat,
)
from scipy import special, stats

import pymc_laplace as pml
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.problem import make_problem
from pymc_laplace.inference import pipeline

ORDERED = pm.distributions.transforms.ordered


@pytest.mark.parametrize(("groups", "latent"), [(25, None), (25, ["level"]), (1500, None)])
def test_a_bounded_period_is_found_beside_any_number_of_effects(groups, latent):
    rng = np.random.default_rng(3)
    hours = rng.uniform(0, 80, (groups, 4))
    y = (
        rng.normal(size=(groups, 1))
        + np.cos(2 * np.pi * hours / 5.5)
        + rng.normal(size=hours.shape)
    )
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.LogNormal("spread", 0, 0.01), shape=(groups, 1))
        pm.Normal(
            "y", level + pt.cos(2 * np.pi * hours / pm.Uniform("period", 3, 20)), 1, observed=y
        )
    period = 5.5 + np.linspace(-1, 1, 401) / np.sqrt(groups) / 2
    residuals = y - np.cos(2 * np.pi * hours / period[:, None, None])
    density = -((residuals**2).sum(axis=(1, 2)) - (residuals.sum(axis=2) ** 2).sum(axis=1) / 5) / 2
    assert_matches_grid(flat(fit(model, latent=latent), "period"), period, density)


def test_a_ridge_penalty_finds_the_mode_that_a_column_in_small_units_needs():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(80, 8)) * np.r_[np.ones(7), 0.005]
    y = rng.normal(300 * X[:, -1])
    with pm.Model() as model:
        slopes = pm.Normal("slopes", 0, pm.HalfCauchy("scale", 1), shape=8)
        pm.Normal("y", X @ slopes, 1, observed=y)
    grid = np.linspace(-12, 9, 600)
    loads, axes = np.linalg.eigh(X @ X.T)
    density = stats.norm.logpdf(
        y @ axes, 0, np.sqrt(1 + np.outer(np.exp(2 * grid), loads.clip(0)))
    ).sum(axis=1)
    assert_matches_grid(
        np.log(flat(fit(model), "scale")), grid, density + grid - np.logaddexp(0, 2 * grid)
    )


@pytest.mark.parametrize("lines", [[655.0], [588.0, 656.0]])
def test_a_spectral_line_far_from_zero_is_found(lines):
    wavelength = np.arange(520.0, 700)

    def intensity(centre, xp=np):
        return 15 * xp.exp(-((wavelength - centre) ** 2) / 12)

    counts = np.round(10 + sum(map(intensity, lines)))
    with pm.Model() as model:
        pm.Poisson("y", 10 + intensity(pm.Normal("line", 610, 40), pt), observed=counts)
    grid = np.linspace(450, 770, 16001)
    density = stats.poisson.logpmf(counts, 10 + intensity(grid[:, None])).sum(axis=1)
    assert_matches_grid(flat(fit(model), "line"), grid, density + stats.norm.logpdf(grid, 610, 40))


def test_a_wall_holds_in_a_wide_regression():
    X = np.random.default_rng(1).normal(size=(8, 24))
    with pm.Model() as model:
        slopes = pm.Normal("slopes", shape=24)
        pm.Potential("sign", pt.switch(slopes[3] > 0, 0, -np.inf))
        pm.Normal("y", X @ slopes, 1, observed=X[:, 3])
    covariance = np.linalg.inv(X.T @ X + np.eye(24))
    mean, sd = (covariance @ X.T @ X[:, 3])[3], np.sqrt(covariance[3, 3])
    result = fit(model)
    assert flat(result, "slopes")[:, 3].min() > 0
    assert_matches_distribution(
        flat(result, "slopes")[:, 3], stats.truncnorm(-mean / sd, np.inf, mean, sd)
    )
    assert np.isnan(result.fit.log_evidence)


@pytest.mark.parametrize(("count", "exposure"), [(400, 800), (2000, 3000)])
def test_slight_errors_do_not_add_up_in_a_total(count, exposure):
    events = np.random.default_rng(0).poisson(exposure, count)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1, 0.001, shape=count), observed=events)
    total = stats.gamma(count + events.sum(), scale=1 / 1.001)
    assert_matches_distribution(flat(fit(model), "rate").sum(axis=1), total)


@pytest.mark.parametrize("latent", [None, ["score"]])
def test_a_factor_has_both_its_signs_and_their_evidence(latent):
    rng = np.random.default_rng(4)
    y = rng.normal(size=(70, 1)) * [0.9, -0.6] + rng.normal(0, 0.4, (70, 2))
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("score", shape=(70, 1)) * pm.Normal("load", shape=2), 0.4, observed=y
        )
    a, b = np.ogrid[-2:2:401j, -2:2:401j]
    variance, along = (
        0.16 + a**2 + b**2,
        ((y[:, 0] * a[..., None] + y[:, 1] * b[..., None]) ** 2).sum(-1),
    )
    density = -((y**2).sum() - along / variance) / 0.32 - 35 * np.log(0.16 * variance)
    density += stats.norm.logpdf(a) + stats.norm.logpdf(b) - 70 * np.log(2 * np.pi)
    result = fit(model, latent=latent)
    assert_matches_grid(flat(result, "load")[:, 0], a, density)
    assert_matches_grid(np.abs(flat(result, "load")[:, 1]), np.abs(b), density)
    assert result.fit.log_evidence == pytest.approx(special.logsumexp(density, b=1e-4), abs=0.1)


def test_effects_with_two_modes_each_are_not_integrated_out():
    with pm.Model() as model:
        root = pm.Normal("root", 0.5, pm.LogNormal("scale", 0.5, 0.01), shape=2, initval=[1, 1])
        pm.Normal("y", root**2, 0.3, observed=[4.0, 3.0])
    grid = np.linspace(-4, 4, 4001)
    density = stats.norm.logpdf(grid, 0.5, np.exp(0.5)) + stats.norm.logpdf(4, grid**2, 0.3)
    assert_matches_grid(flat(fit(model), "root")[:, 0], grid, density)


def test_a_hard_change_point():
    day, rng = np.arange(80), np.random.default_rng(5)
    y = rng.normal(3.0 * (day > 51))
    with pm.Model() as model:
        pm.Normal(
            "y",
            pt.switch(day > pm.Uniform("when", 0, 79), pm.Normal("rise", 0, 5), 0),
            1,
            observed=y,
        )
    when = np.linspace(0.005, 78.995, 7900)
    after = day > when[:, None]
    precision = after.sum(axis=1) + 1 / 25
    assert_matches_grid(
        flat(fit(model), "when"), when, ((after @ y) ** 2 / precision - np.log(precision)) / 2
    )


def test_a_power_of_a_sum_that_is_sometimes_zero():
    dose = np.r_[np.zeros(5), np.linspace(0.1, 3, 30)]
    y = np.random.default_rng(0).normal((2 * dose) ** 0.5, 0.2)
    with pm.Model() as model:
        pm.Normal("y", (pm.Uniform("gain", 0, 5) * dose) ** pm.Uniform("power"), 0.2, observed=y)
    gain, power = np.ogrid[1:4:300j, 0.3:0.7:300j]
    density = stats.norm.logpdf(y, (gain[..., None] * dose) ** power[..., None], 0.2).sum(axis=-1)
    assert_matches_grid(flat(fit(model), "gain"), gain, density)


def test_flat_priors_on_a_likelihood_that_levels_off_are_refused():
    successes = np.random.default_rng(0).binomial(12, np.random.default_rng(1).beta(8, 8, 40))
    with pm.Model() as model:
        pm.BetaBinomial(
            "y", n=12, alpha=pm.HalfFlat("a"), beta=pm.HalfFlat("b"), observed=successes
        )
    with pytest.raises(pml.LaplaceError, match=r"Give [ab].* a proper prior"):
        fit(model)


def test_rounding_error_far_out_in_a_vague_prior_is_no_mode():
    successes = np.random.default_rng(0).binomial(30, np.random.default_rng(1).beta(4, 4, 200))
    with pm.Model() as model:
        size = pm.HalfCauchy("size", 100)
        pm.BetaBinomial("y", n=30, alpha=size, beta=size, observed=successes)
    grid = np.linspace(1, 10, 901)
    density = stats.betabinom.logpmf(successes, 30, grid[:, None], grid[:, None]).sum(axis=1)
    assert_matches_grid(
        flat(fit(model), "size"), grid, density + stats.halfcauchy.logpdf(grid, 0, 100)
    )


def test_a_scale_with_a_normal_prior_stays_positive():
    y = np.array([1.0, -0.5, 0.2, 2.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", 0, pm.Normal("scale", 0.5, 1), shape=4), 1, observed=y)
    grid = np.linspace(0.0025, 5.9975, 1200)
    density = (
        stats.norm.logpdf(y, 0, np.hypot(1, grid)[:, None]).sum(axis=1) - (grid - 0.5) ** 2 / 2
    )
    assert_matches_grid(flat(fit(model), "scale"), grid, density)


def test_ordered_cutpoints_start_themselves_and_have_a_normalised_evidence():
    counts = np.array([9, 14, 6, 11])
    with pm.Model() as model:
        cuts = pm.Normal("cuts", 0, 1.5, shape=3, transform=ORDERED)
        pm.OrderedLogistic("y", 0.0, cuts, observed=np.repeat(range(4), counts), compute_p=False)
    prior = np.sort(np.random.default_rng(0).normal(0, 1.5, (1_000_000, 3)))
    likelihood = np.log(np.diff(special.expit(prior), prepend=0, append=1)) @ counts
    result = fit(model)
    assert_matches_grid(flat(result, "cuts")[:, 0], prior[:, 0], likelihood)
    assert result.fit.log_evidence == pytest.approx(special.logsumexp(likelihood, b=1e-6), abs=0.1)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.GaussianRandomWalk("x", sigma=1, init_dist=pm.Flat.dist(), shape=3),
        lambda: pm.Normal("x", [-1, 0, 2], 1, transform=ORDERED),
        lambda: pm.Normal("x", 1, 1, shape=3, transform=pm.distributions.transforms.log),
    ],
    ids=["flat start", "ordered with unlike means", "cut by its transform"],
)
def test_a_prior_of_unknown_mass_has_no_evidence(prior):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=[0.0, 1.0, 2.0])
    result = fit(model).fit
    assert np.isnan(result.log_evidence)
    assert result.attrs["log_evidence_method"] == "undefined"


def skewed_model():
    with pm.Model() as model:
        pm.Gamma("x", 1.5, 1, shape=50)
    return model


def test_chains_report_their_statistics_and_an_effective_size_that_arviz_confirms():
    result = fit(skewed_model())
    assert result.fit.attrs["method"] == "hamiltonian moves"
    assert {"lp", "energy", "diverging", "n_steps", "step_size"} <= set(result.sample_stats)
    x = flat(result, "x")
    expected = (stats.gamma(1.5).logpdf(x) + np.log(x)).sum(axis=1)
    np.testing.assert_allclose(result.sample_stats["lp"].to_numpy().ravel(), expected)
    assert result.fit.r_hat < 1.01
    assert 0.6 < result.fit.ess / az.ess(result)["x"].min() < 1.3


def test_the_last_stage_is_nuts_on_the_compiled_model(monkeypatch):
    monkeypatch.setattr(pipeline, "_stages", lambda *_: iter(()))
    y = np.array([0.3, -1.0, 2.2, 0.9])
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("effect", 0, pm.LogNormal("scale", 0, 0.3), shape=4), 1, observed=y
        )
    result, grid = fit(model), np.linspace(0.1, 5, 1000)
    assert result.fit.attrs["method"] == "NUTS"
    density = stats.norm.logpdf(y, 0, np.hypot(1, grid)[:, None]).sum(axis=1)
    assert_matches_grid(flat(result, "scale"), grid, density + stats.lognorm(0.3).logpdf(grid))


def test_a_refusal_carries_its_draws_and_does_not_blame_a_proper_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("root", 0, 3, shape=14) ** 2, 0.1, observed=np.full(14, 9.0))
    with pytest.raises(pml.LaplaceError, match=r"root\[.*modes") as caught:
        fit(model, draws=250)
    assert "proper prior" not in str(caught.value)
    assert_close_to_posterior(np.abs(flat(caught.value.result, "root")).ravel(), 3, 0.1 / 6)


X = np.random.default_rng(0).normal(size=(12, 2))
Y = np.arange(12) % 2
PROOFS = {
    "logistic": (True, lambda e: pm.Bernoulli("y", logit_p=e, observed=Y)),
    "probit": (True, lambda e: pm.Bernoulli("y", pm.math.invprobit(e), observed=Y)),
    "binomial": (True, lambda e: pm.Binomial("y", 3, logit_p=e, observed=Y)),
    "poisson": (True, lambda e: pm.Poisson("y", pt.exp(e), observed=Y)),
    "normal": (True, lambda e: pm.Normal("y", 3 - e, 2, observed=Y)),
    "softmax": (True, lambda e: pm.Categorical("y", logit_p=pt.stack([e, -e], 1), observed=Y)),
    "student": (False, lambda e: pm.StudentT("y", nu=3, mu=e, observed=Y)),
    "squared mean": (False, lambda e: pm.Normal("y", e**2, observed=Y)),
    "identity link": (False, lambda e: pm.Poisson("y", 9 + e, observed=Y)),
    "guessing": (False, lambda e: pm.Bernoulli("y", 0.2 + 0.8 * pt.sigmoid(e), observed=Y)),
    "negative weight": (False, lambda e: pm.Potential("y", (Y - 0.5) * pt.softplus(e))),
    "wall": (False, lambda e: pm.Potential("y", pt.switch(e < 50, 0, -np.inf))),
    "maximum": (False, lambda e: pm.Potential("y", e.max())),
    "product": (False, lambda e: pm.Potential("y", -e.prod())),
}


@pytest.mark.parametrize("name", PROOFS)
def test_only_log_concave_models_are_proved_so(name):
    expected, likelihood = PROOFS[name]
    with pm.Model() as model:
        likelihood(X @ pm.Normal("beta", shape=2))
    graph = ModelGraph(model, np.random.default_rng(0))
    assert make_problem(graph, integrate=True, insist=False).log_concave == expected


def test_long_data_are_explored_on_a_subsample_and_keep_both_modes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 1))
    y = rng.standard_t(5, 60_000) + 2 * x[:, 0]
    with pm.Model() as mirrored:
        pm.StudentT("y", nu=5, mu=x @ pm.Normal("root", 0.2, 1, shape=1) ** 2, observed=y)
    share = special.expit(2 * 0.2 * np.sqrt(2))
    assert (flat(fit(mirrored, draws=250), "root") > 0).mean() == pytest.approx(share, abs=0.04)
    with pm.Model() as single:
        mean = x @ pm.Normal("slope", shape=1)
        pm.StudentT("y", nu=5, mu=mean, sigma=pm.HalfNormal("sd"), observed=y)
    assert fit(single).fit.attrs["method"] == "normal"
