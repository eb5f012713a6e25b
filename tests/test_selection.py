"""Evidence against closed forms, and leave-one-out against NUTS and exact refits."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from oracles import fit, logistic_data, table
from scipy import special, stats

import pymc_laplace as pml
from pymc_laplace.posterior import loo as loo_module
from pymc_laplace.posterior.sigma_points import sigma_points

pytestmark = pytest.mark.filterwarnings("ignore:The Laplace approximation is poor")


def beta_binomial(a=1.0, successes=(0, 1, 9)):
    with pm.Model() as model:
        pm.Binomial("y", 9, pm.Beta("p", a, a, shape=len(successes)), observed=successes)
    return model, stats.betabinom(9, a, a).logpmf(successes).sum()


def gamma_poisson(size):
    counts = np.random.default_rng(0).poisson(2, size)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=size), observed=counts)
    return model, stats.nbinom(2, 0.5).logpmf(counts).sum()


def unknown_variance():
    y = np.array([0.3, -1.2, 2.5, 0.9])
    with pm.Model() as model:
        sigma = pm.InverseGamma("variance", 2, 3) ** 0.5
        pm.Normal("y", pm.Normal("mu", 0, 2 * sigma), sigma, observed=y)
    return model, stats.multivariate_t(shape=1.5 * (np.eye(4) + 4), df=4).logpdf(y)


@pytest.mark.parametrize(
    "case", [beta_binomial, unknown_variance, lambda: gamma_poisson(1), lambda: gamma_poisson(40)]
)
def test_the_corrected_evidence_matches_closed_forms(case):
    model, exact = case()
    result = fit(model).fit
    assert result.attrs["log_evidence_method"] != "laplace"
    assert abs(result.log_evidence - exact) < min(0.05, 4 * result.log_evidence_error + 0.005)


def test_the_evidence_says_what_it_is():
    assert fit(beta_binomial()[0], "normal").fit.attrs["log_evidence_method"] == "laplace"
    with pm.Model() as improper:
        pm.Normal("y", pm.Flat("mu"), observed=[1.0, 2.0])
    result = fit(improper)
    assert np.isnan(result.fit.log_evidence)
    with pytest.raises(ValueError, match="'loose' has an improper prior"):
        pml.model_probabilities({"loose": result})


def test_model_probabilities():
    (flat, flat_evidence), (ends, ends_evidence) = beta_binomial(1.0), beta_binomial(0.5)
    fits = {"flat": fit(flat), "ends": fit(ends)}
    found = pml.model_probabilities(fits, prior={"flat": 3, "ends": 1})["probability"]
    assert abs(found["flat"] - special.expit(np.log(3) + flat_evidence - ends_evidence)) < 0.015
    with pytest.raises(ValueError, match="same data"):
        pml.model_probabilities(fits | {"other": fit(beta_binomial(1.0, (0, 2, 9))[0])})


@pytest.fixture(scope="module")
def pima():
    model = pml.logistic_model(table("MASS", "Pima.tr"), "type")
    nuts = pm.sample(model=model, random_seed=0, quiet=True, cores=1, chains=4)
    pm.compute_log_likelihood(nuts, model=model, progressbar=False)
    return model, nuts, az.loo(nuts, pointwise=True)


@pytest.mark.parametrize("approximation", ["auto", "normal", "student_t"])
def test_leave_one_out_agrees_with_nuts(pima, approximation):
    model, _, expected = pima
    found = pml.loo(fit(model, approximation), model)
    # The Monte Carlo error of each total is about 0.08.
    assert abs(found.elpd - expected.elpd) < 0.35
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i, atol=0.15)


def test_leave_one_out_of_nuts_draws_is_that_of_arviz(pima):
    model, nuts, expected = pima
    found = pml.loo(nuts, model)
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i, atol=0.005)
    np.testing.assert_allclose([found.se, found.p], [expected.se, expected.p], rtol=0.005)


def test_leave_one_out_feeds_compare(pima):
    small = pml.logistic_model("type ~ bp", table("MASS", "Pima.tr"))
    scores = {name: pml.loo(fit(m), m) for name, m in {"small": small, "all": pima[0]}.items()}
    assert list(az.compare(scores).index) == ["all", "small"]


def test_leave_one_out_matches_exact_refits():
    y = np.random.default_rng(0).normal(1, 1, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=y)
    exact = stats.norm((y.sum() - y) / 30, np.sqrt(1 + 1 / 30)).logpdf(y)
    np.testing.assert_allclose(pml.loo(fit(model), model).elpd_i, exact, atol=0.03)


def with_arviz(model):
    result = fit(model, draws=250)
    ours = pml.loo(result, model)
    pm.compute_log_likelihood(
        result, model=model, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    return ours, az.loo(result, pointwise=True)


@pytest.mark.parametrize("kind", ["walks", "table", "counts"])
def test_leave_one_out_has_the_shape_and_standard_error_of_arviz(kind):
    y = np.random.default_rng(0).normal(size=(12, 3))
    with pm.Model(coords={"unit": list("abcdefghijkl"), "step": [1, 2, 3]}) as model:
        mu, dims = pm.Normal("mu"), ("unit", "step")
        if kind == "walks":
            pm.GaussianRandomWalk("y", mu, 2, init_dist=pm.Normal.dist(), observed=y, dims=dims)
        elif kind == "table":
            pm.Normal("y", mu, observed=y)
        else:
            shares = pm.math.softmax(mu * np.arange(3))
            pm.Multinomial("y", 3, shares, observed=np.argsort(y), dims=dims)
    ours, theirs = with_arviz(model)
    xr.testing.assert_allclose(ours.elpd_i, theirs.elpd_i, atol=0.01)
    assert ours.se == pytest.approx(theirs.se, rel=0.01, abs=1e-3)


def test_leave_one_out_refuses_a_model_of_other_data():
    with pytest.raises(ValueError, match="other observations"):
        pml.loo(fit(beta_binomial()[0], draws=10), beta_binomial(1.0, (0, 2, 9))[0])


def test_a_row_of_weight_three_is_three_observations():
    births = table("MASS", "birthwt").assign(n=np.arange(189) % 4)
    repeated = births.loc[births.index.repeat(births["n"])].reset_index(drop=True)
    weighted = pml.logistic_model("low ~ lwt + smoke", births, weights="n")
    result = fit(weighted)
    plain = pml.logistic_model("low ~ lwt + smoke", repeated)
    # The same draws for both, so that only the bookkeeping can differ.
    found = pml.loo(result, weighted)
    expected = pml.loo(xr.DataTree.from_dict({"posterior": result["posterior"]}), plain)
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i, atol=1e-3)
    for field in ("elpd", "se", "p", "n_data_points"):
        assert found[field] == pytest.approx(expected[field], rel=1e-3)


@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
@pytest.mark.parametrize("family", ["logistic", "normal", "generative"])
def test_many_rows_are_scored_as_if_by_every_draw(family, monkeypatch):
    X, y = logistic_data(6000, 4)
    X[0] *= 25
    with pm.Model() as model:
        eta = pm.Normal("a") + X @ pm.Normal("b", shape=4)
        if family == "logistic":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        else:
            pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=y + X[:, 0])
    if family == "generative":
        model = pml.generative_model(X[1:, :2], y[1:])
    result = fit(model)
    quick = pml.loo(result, model)
    monkeypatch.setattr(loo_module, "_FEW_DENSITIES", np.inf)
    full = pml.loo(result, model)
    assert not np.array_equal(quick.elpd_i, full.elpd_i)
    np.testing.assert_allclose(quick.elpd_i, full.elpd_i, atol=3e-4)
    np.testing.assert_allclose([quick.elpd, quick.p], [full.elpd, full.p], atol=0.02)
    assert quick.pareto_k.max() == full.pareto_k.max()


@pytest.mark.parametrize("seed", range(5))
def test_sigma_points_have_the_moments_of_the_draws(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 30)
    draws = rng.normal(size=(size, size - 1)) @ rng.normal(size=(size - 1, 1000)) + 100
    draws *= 10.0 ** rng.integers(-6, 6, (size, 1))
    (points, constant), weights = sigma_points([draws, np.full((1, 1000), 0.1)])
    np.testing.assert_allclose(points @ weights, draws.mean(axis=1))
    np.testing.assert_allclose(
        np.cov(points, aweights=weights, ddof=0), np.cov(draws, ddof=0), rtol=1e-6
    )
    np.testing.assert_allclose(constant, 0.1)
    assert sigma_points([rng.standard_cauchy((2, 1000))]) is None


@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
@pytest.mark.parametrize("covariance", ["shared", "diagonal", "full"])
def test_a_generative_model_is_scored_by_the_label_given_its_row(covariance):
    flowers = table("datasets", "iris")
    X, y = flowers[["Sepal.Length", "Sepal.Width"]], flowers["Species"]
    model = pml.generative_model(X, y, covariance=covariance, pointwise=covariance == "shared")
    found = pml.loo(fit(model), model)
    for row in (41, 57, 106):
        others = pml.generative_model(X.drop(row), y.drop(row), covariance=covariance)
        p = pml.predict_proba(fit(others), X.loc[[row]]).sel({"class": y[row]}).item()
        assert found.elpd_i[row] == pytest.approx(np.log(p), abs=0.1)
