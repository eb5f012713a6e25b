"""Ordered classes, against SciPy and a published table."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from oracles import fit, flat, mode, table
from scipy import special, stats
from test_regression import logp

import pymc_laplace as pml
from pymc_laplace.models.curves import Logistic, Normal

LEVELS = pd.CategoricalDtype(["Low", "Medium", "High"], ordered=True)
TYPES = pd.CategoricalDtype(["Tower", "Apartment", "Atrium", "Terrace"])
HOUSING = table("MASS", "housing").astype(
    {"Sat": LEVELS, "Infl": LEVELS, "Cont": LEVELS, "Type": TYPES}
)
FORMULA = "Sat ~ Infl + Type + Cont"
LINKS = [("logit", stats.logistic), ("probit", stats.norm)]
RNG = np.random.default_rng(0)
X, Y = RNG.normal(3, 1, size=(30, 2)), RNG.integers(4, size=30)
BETA, CUTPOINTS = np.array([0.5, -0.4]), np.array([-1.0, 0.2, 0.7])
POINT = {"beta": BETA, "cutpoints_ordered__": np.r_[CUTPOINTS[0], np.log(np.diff(CUTPOINTS))]}


def test_the_housing_estimates_of_venables_and_ripley():
    model = pml.ordinal_model(FORMULA, HOUSING, weights="Freq", prior_precision=0)
    found = mode(fit(model, "normal", space="original"))
    expected = [0.5664, 1.2888, -0.5724, -0.3662, -1.0910, 0.3603, -0.4961, 0.6907]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("link", "noise"), LINKS)
def test_the_likelihood(link, noise):
    model = pml.ordinal_model(X, Y, link=link, prior_precision=0, weights=Y + 1, offset=0.3)
    edges = np.r_[-np.inf, CUTPOINTS, np.inf] - (X @ BETA + 0.3)[:, None]
    expected = (Y + 1) * np.log(np.diff(noise.cdf(edges))[np.arange(30), Y])
    np.testing.assert_allclose(logp(model, ["y"], **POINT), expected)


@pytest.mark.parametrize(("curve", "noise"), [(Logistic(), stats.logistic), (Normal(), stats.norm)])
@pytest.mark.parametrize(
    "ends", [(-1, 1), (30, 31), (-31, -30), (35, 1e6), (-1e6, 35), (2, 2.0001)]
)
def test_an_intervals_probability_and_derivatives_hold_in_the_tails(curve, noise, ends):
    def exact(shift):
        low, high = np.add(ends, shift)
        low, high = (-high, -low) if low + high > 0 else (low, high)
        return special.logsumexp(noise.logcdf([high, low]), b=[1, -1])

    shift = pt.dscalar()
    value = curve.log_interval(ends[0] + shift, ends[1] + shift)
    slope = pytensor.grad(value, shift)
    found = pytensor.function(
        [shift], [value, slope, pytensor.grad(slope, shift)], mode="FAST_COMPILE"
    )(0)
    below, at, above = map(exact, [-0.01, 0, 0.01])
    expected = [at, (above - below) / 0.02, (above + below - 2 * at) / 1e-4]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_two_classes_are_a_logistic_regression_with_its_prior():
    ordinal = logp(pml.ordinal_model(X, Y > 1), beta=BETA, centred_cutpoints_ordered__=[0.4])
    intercept = -0.4 - X.mean(axis=0) @ BETA
    assert ordinal == pytest.approx(logp(pml.logistic_model(X, Y > 1), beta=np.r_[intercept, BETA]))


def test_the_latent_density_is_the_joint_one():
    model = pml.ordinal_model(X, Y, link="probit", latent=True, prior_precision=0)
    z = np.r_[CUTPOINTS[0] - 1, (CUTPOINTS[1:] + CUTPOINTS[:-1]) / 2, CUTPOINTS[-1] + 1][Y]
    terms = model.logp([model["y"], model["z"]], jacobian=False)
    found = model.compile_fn(terms, mode="FAST_COMPILE")(POINT | {"z_interval__": np.zeros(30)})
    assert found == pytest.approx(stats.norm.logpdf(z, X @ BETA).sum())


@pytest.mark.parametrize(("link", "noise"), LINKS)
def test_predictions_effects_and_predictive_draws(link, noise):
    model = pml.ordinal_model(FORMULA, HOUSING, link=link, weights="Freq")
    result = fit(model, draws=250)

    def by_hand(matrix):
        scores = flat(result, "cutpoints") - (matrix @ flat(result, "beta").T)[..., None]
        return np.diff(noise.cdf(scores), prepend=0, append=1).mean(axis=1)

    matrix = model["X"].get_value()
    found = pml.predict_proba(result, HOUSING, ci_prob=0.9)
    np.testing.assert_allclose(found, by_hand(matrix))
    assert set(pml.decide(found)["action"].values) <= set(LEVELS.categories)
    high, low = (by_hand(np.column_stack([matrix[:, :-1], np.full(72, v)])) for v in (1, 0))
    effects = pml.marginal_effects(result, model=model, columns=["Cont"])
    np.testing.assert_allclose(effects["mean"], np.average(high - low, 0, HOUSING["Freq"]))
    if link == "logit":
        ratio = pml.odds_ratios(result, HOUSING).loc[("Cont", "High vs Low", "higher"), "median"]
        assert ratio == pytest.approx(np.exp(np.median(flat(result, "beta")[:, -1])))
    options = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}, "random_seed": 0}
    y = pm.sample_posterior_predictive(result, model, **options).posterior_predictive["y"]
    np.testing.assert_allclose((y == 1).mean(("chain", "draw")), found[:, 1], atol=0.05)


def test_order_is_demanded_and_pointed_to():
    with pytest.raises(ValueError, match=r"no order.*ordered=True"):
        pml.ordinal_model(FORMULA, table("MASS", "housing"))
    with pytest.warns(UserWarning, match="ordinal_model"):
        pml.softmax_model(FORMULA, HOUSING)
    with pytest.raises(ValueError, match="link='probit'"):
        pml.ordinal_model(X, Y, latent=True)
