"""Random effects: found in any style, integrated out, and corrected."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from oracles import assert_close_to_posterior, assert_matches_grid, fit, flat, mode, table
from scipy import linalg, special, stats

import pymc_laplace as pml
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.problem import make_problem
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import newton
from pymc_laplace.inference.transforms.base import TransformedDensity
from pymc_laplace.inference.transforms.transport import Transport

pytestmark = pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def marginal_of(model):
    graph = ModelGraph(model, np.random.default_rng(0), latent=None)
    problem = make_problem(graph, integrate=True, insist=False)
    scale = np.ones(graph.size - problem.block.size)
    return Marginal(problem.density, problem.block, graph.start, scale)


STYLES = {
    "centred": lambda mu, tau: pm.Normal("u", mu, tau, shape=8),
    "precision": lambda mu, tau: pm.Normal("u", mu, tau=tau**-2, shape=8),
    "non-centred": lambda mu, tau: mu + tau * pm.Normal("u", shape=8),
    "indicators": lambda mu, tau: mu + np.eye(8) @ pm.Normal("u", 0, tau, shape=8),
    "multivariate": lambda mu, tau: pm.MvNormal("u", mu * np.ones(8), tau**2 * np.eye(8)),
}


def schools(style):
    with pm.Model() as model:
        theta = STYLES[style](pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 10))
        pm.Normal("y", pm.Deterministic("theta", theta), ERRORS, observed=EFFECTS)
    return model


def schools_log_density(tau):
    covariance = 25 + np.diag(ERRORS**2 + tau**2)
    return stats.multivariate_normal(cov=covariance).logpdf(EFFECTS) + stats.halfnorm(0, 10).logpdf(
        tau
    )


@pytest.mark.parametrize("style", STYLES)
def test_eight_schools_in_any_style(style):
    result = fit(schools(style))
    tau = np.linspace(0.025, 49.975, 1000)
    density = np.array([schools_log_density(t) for t in tau])
    assert result.fit.attrs["integrated"] == "u, mu"
    assert list(result.fit.rows) == ["mu", "tau_log__"]
    assert_matches_grid(flat(result, "tau"), tau, density)
    assert abs(result.fit.log_evidence - special.logsumexp(density, b=0.05)) < 0.05

    prior = 25 + tau[:, None, None] ** 2 * np.eye(8)
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag(ERRORS**-2))
    means, weights = covariance @ (EFFECTS / ERRORS**2), special.softmax(density)
    variance = weights @ (covariance.diagonal(0, 1, 2) + (means - weights @ means) ** 2)
    assert_close_to_posterior(flat(result, "theta"), weights @ means, np.sqrt(variance))


def test_the_marginal_is_exact_for_a_gaussian_likelihood():
    log_tau = np.array([-3.0, 0.0, 1.5, 3.0])
    exact = [schools_log_density(np.exp(value)) + value for value in log_tau]
    np.testing.assert_allclose(marginal_of(schools("centred")).log_density(log_tau[None]), exact)


def test_the_marginal_agrees_with_quadrature_at_a_large_count():
    counts = np.array([198, 35, 60, 24])
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("u", 0, pm.LogNormal("sd"), shape=4)), observed=counts)
    u, log_sd = np.linspace(-2, 7, 9001)[:, None], np.linspace(-1, 3.5, 91)
    likelihood = stats.poisson(np.exp(u)).logpmf(counts)
    exact = stats.norm.logpdf(log_sd) + [
        special.logsumexp(likelihood + stats.norm(0, sd).logpdf(u), axis=0, b=0.001).sum()
        for sd in np.exp(log_sd)
    ]
    # The Laplace error of a count n is about 1 / (12 n).
    np.testing.assert_allclose(
        marginal_of(model).conditionals(log_sd[None, 20::20], 1e-5).values,
        exact[20::20],
        atol=0.012,
    )
    assert_matches_grid(np.log(flat(fit(model), "sd")), log_sd, exact)


def test_tiny_binary_clusters_are_corrected_to_quadrature():
    rng = np.random.default_rng(0)
    successes = rng.binomial(3, special.expit(rng.normal(0.5, 2, 200)))
    with pm.Model() as model:
        eta = pm.Normal("u", pm.Normal("level", 0, 2), pm.HalfNormal("sd", 3), shape=200)
        pm.Binomial("y", 3, logit_p=eta, observed=successes)
    level, sd = np.ogrid[-1:2:121j, 0.5:4.5:121j]
    nodes, weights = special.roots_hermitenorm(60)
    p = special.expit(level[..., None] + sd[..., None] * nodes)
    density = -(level**2) / 8 - sd**2 / 18
    for count, times in enumerate(np.bincount(successes)):
        density = density + times * np.log(stats.binom.pmf(count, 3, p) @ weights)
    result = fit(model)
    assert_matches_grid(flat(result, "sd"), sd, density)
    assert_matches_grid(flat(result, "level"), level, density)


def test_lme4s_fit_of_cbpp():
    frame = table("lme4", "cbpp")
    design = np.c_[np.ones(56), pd.get_dummies(frame.period, drop_first=True)]
    with pm.Model() as model:
        herd = pm.Normal("herd", 0, pm.HalfFlat("sd"), shape=15)[frame.herd.to_numpy() - 1]
        eta = design @ pm.Flat("beta", shape=4) + herd
        pm.Binomial("y", frame["size"], logit_p=eta, observed=frame.incidence)
    result = fit(model, "normal", latent=["herd"], space="original")
    np.testing.assert_allclose(mode(result), [0.642, -1.398, -0.992, -1.128, -1.580], atol=0.001)


def test_a_centred_hierarchy_has_no_plain_approximation():
    with pytest.raises(pml.LaplaceError, match=r"tau_log__.*'auto'"):
        fit(schools("centred"), "normal")
    with pytest.raises(ValueError, match="'typo'"):
        fit(schools("centred"), latent=["typo"])


def nested(sd):
    frame = table("lme4", "Pastes")
    batch, cask = pd.factorize(frame.batch)[0], pd.factorize(frame["sample"])[0]
    casks = pm.Normal("casks", pm.Normal("batches", 60, sd[0], shape=10)[batch[::2]], sd[1])
    pm.Normal("y", casks[cask], 0.8, observed=frame.strength)
    return frame.strength - 60, [np.equal.outer(g, g) for g in (batch, cask)], 0.8


def crossed_zero_sum(sd):
    frame = table("lme4", "Penicillin")
    groups = [pd.factorize(frame[name])[0] for name in ("plate", "sample")]
    mean = 23 + sum(
        pm.ZeroSumNormal(f"u{i}", sigma=sd[i], shape=int(g.max()) + 1)[g]
        for i, g in enumerate(groups)
    )
    pm.Normal("y", mean, 0.55, observed=frame.diameter)
    return frame.diameter - 23, [np.equal.outer(g, g) - 1 / (g.max() + 1) for g in groups], 0.55


def varying_slopes(sd):
    rng = np.random.default_rng(0)
    group, x = np.repeat(range(70), 3), rng.normal(size=210)
    y = rng.normal(size=70)[group] + 0.4 * rng.normal(size=70)[group] * x + rng.normal(size=210)
    lines = pm.Normal("z", shape=(70, 2)) * sd
    pm.Normal("y", lines[group, 0] + lines[group, 1] * x, 1, observed=y)
    same = np.equal.outer(group, group)
    return y, [same, same * np.outer(x, x)], 1.0


def walk_and_noise(sd):
    y = table("datasets", "Nile").value.to_numpy() / 100 - 9
    walk = pm.GaussianRandomWalk("walk", sigma=sd[0], init_dist=pm.Normal.dist(0, sd[0]), shape=100)
    pm.Normal("y", walk, sd[1], observed=y)
    return y, [np.minimum.outer(range(1, 101), range(1, 101)), np.eye(100)], 0.0


@pytest.mark.parametrize("body", [nested, crossed_zero_sum, varying_slopes, walk_and_noise])
def test_two_variance_components_against_their_exact_posterior(body):
    with pm.Model() as model:
        y, (first, second), noise = body(pm.HalfNormal("sd", 3, shape=2))
    draws = flat(fit(model), "sd")
    edges = np.linspace(np.maximum(0, 0.5 * draws.min(axis=0) - 0.05), 1.3 * draws.max(axis=0), 61)
    a, b = ((edges[1:] + edges[:-1]) / 2).T
    density = np.empty((60, 60))
    for i, j in np.ndindex(60, 60):
        root = np.linalg.cholesky(
            a[i] ** 2 * first + b[j] ** 2 * second + noise**2 * np.eye(len(y))
        )
        residual = linalg.solve_triangular(root, y, lower=True)
        density[i, j] = -np.log(root.diagonal()).sum() - residual @ residual / 2
    density -= (a[:, None] ** 2 + b**2) / 18
    assert_matches_grid(draws[:, 0], a[:, None], density)
    assert_matches_grid(draws[:, 1], b, density)


def spatial(sd):
    rng, ring = np.random.default_rng(0), np.roll(np.eye(130, dtype=int), 1, axis=0)
    areas = sd[0] * pm.ICAR("areas", W=ring + ring.T) + sd[1] * pm.Normal("own", shape=130)
    pm.Poisson("y", pt.exp(pm.Normal("level") + areas), observed=rng.poisson(rng.gamma(3, 3, 130)))


def test_an_intercept_stays_out_of_the_block_of_a_field_with_no_level_of_its_own():
    with pm.Model() as model:
        spatial(pm.HalfNormal("sd", 3, shape=2))
    marginal = marginal_of(model)
    assert (marginal.block.size, marginal.size) == (260, 3)


def dense_field(sd):
    x = np.linspace(0, 6, 150)
    kernel = sd[0] ** 2 * pm.gp.cov.Matern32(1, 1 + sd[1])
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(2 * x)))
    pm.Poisson("y", pt.exp(pm.gp.Latent(cov_func=kernel).prior("f", x[:, None])), observed=y)


@pytest.mark.parametrize("body", [nested, varying_slopes, spatial, dense_field])
@np.errstate(all="ignore")  # as in laplace_fit
def test_the_transport_is_an_exact_change_of_variables(body):
    with pm.Model() as model:
        body(pm.HalfNormal("sd", 3, shape=2))
    marginal = marginal_of(model)
    transform = Transport(marginal, newton(marginal, np.zeros(marginal.size), 1e-3, 2)).whitening(
        True
    )
    size, density = marginal.joint.size, TransformedDensity(marginal.joint, transform)
    z, steps = np.random.default_rng(0).normal(size=(size, 1)), 1e-4 * np.eye(size)
    jacobian = (transform.apply(z + steps) - transform.apply(z - steps)) / 2e-4
    expected = np.linalg.slogdet(jacobian)[1]
    np.testing.assert_allclose(transform.forward(z).log_jacobian, expected, atol=1e-5)
    near, far = (
        density.log_density(z + s) - density.log_density(z - s) for s in (10 * steps, 20 * steps)
    )
    slope = (8 * near - far) / 12e-3  # to fourth order, for a penalty on a sum is stiff
    np.testing.assert_allclose(density.gradient(z)[1][:, 0], slope, atol=1e-5)


def test_named_dimension_effects():
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        theta = pmd.Normal(
            "theta", pmd.Normal("mu", 0, 5), pmd.HalfNormal("tau", 10), dims="school"
        )
        errors, effects = (pmd.as_xtensor(a, dims=("school",)) for a in (ERRORS, EFFECTS))
        pmd.Normal("y", theta, errors, observed=effects)
    tau = np.linspace(0.05, 49.95, 500)
    density = np.array([schools_log_density(t) for t in tau])
    assert_matches_grid(flat(fit(model), "tau"), tau, density)


def test_builders_with_groups_agree_with_nuts():
    frame = table("lme4", "cbpp")
    model = pml.logistic_model("incidence ~ C(period)", frame, trials="size", groups="herd")
    result = fit(model)
    nuts = pm.sample(
        4000, model=model, random_seed=0, quiet=True, cores=1, chains=4, target_accept=0.95
    )
    for name in ("beta", "herd_effect"):
        assert_close_to_posterior(
            flat(result, name), flat(nuts, name).mean(0), flat(nuts, name).std(0)
        )
    assert abs(pml.loo(result, model).elpd - pml.loo(nuts, model).elpd) < 1.5


def test_many_effects_of_known_scale_are_integrated_out():
    y = np.random.default_rng(0).normal(0, 2, (6000, 2))
    with pm.Model() as model:
        effects = pm.Normal("u", shape=12_000)[np.arange(12_000)]
        pm.Normal("y", pm.Normal("mu") + effects, 1, observed=y.ravel())
    result = fit(model, draws=250, var_names=["mu"])
    assert list(result.fit.rows) == ["mu"]
    np.testing.assert_allclose(mode(result), y.sum() / 12_002, rtol=1e-5)
    np.testing.assert_allclose(result.fit.covariance_matrix, 1 / 6001, rtol=1e-4)


@pytest.mark.parametrize("family", ["beta", "dirichlet"])
def test_conjugate_probabilities_are_integrated_out_exactly(family):
    hits = np.array([0, 0, 9, 1, 0, 12, 3, 0])
    with pm.Model() as model:
        size = pm.LogNormal("size", 0, 1.5)
        if family == "beta":
            p = pm.Beta("p", size, 2 * size, shape=8)
            pm.Binomial("y", 12, p, observed=hits)
        else:
            p = pm.Dirichlet("p", size * np.array([1, 2]), shape=(8, 2))
            pm.Multinomial("y", 12, p, observed=np.c_[hits, 12 - hits])
        pm.Deterministic("first", p if family == "beta" else p[:, 0])
    grid = np.linspace(-7, 4, 1101)
    a = np.exp(grid)[:, None]
    density = stats.betabinom.logpmf(hits, 12, a, 2 * a).sum(axis=1) + stats.norm.logpdf(
        grid, 0, 1.5
    )
    given, weights, result = (
        stats.beta(a + hits, 2 * a + 12 - hits),
        special.softmax(density),
        fit(model),
    )
    assert result.fit.attrs["integrated"] == "p"
    assert abs(result.fit.log_evidence - special.logsumexp(density, b=0.01)) < 0.05
    assert_matches_grid(np.log(flat(result, "size")), grid, density)
    mean = weights @ given.mean()
    sd = np.sqrt(weights @ (given.var() + given.mean() ** 2) - mean**2)
    assert_close_to_posterior(flat(result, "first"), mean, sd)
    assert np.array_equal(flat(result, "first"), flat(result, "p").reshape(4000, 8, -1)[..., 0])
