import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from oracles import assert_matches_grid, fit, flat, logistic_data, table
from scipy import sparse, special, stats

import pymc_laplace as pml

pytestmark = pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")


@pytest.fixture(scope="module")
def births():
    births = table("MASS", "birthwt")
    return births.assign(race=births["race"].map({1: "a", 2: "b", 3: "c"}))


def at_mode(model):
    """A posterior of one draw, the mode, where a flat prior gives what statsmodels estimates."""
    idata = fit(model, "normal", chains=1, draws=1)
    beta = idata.posterior["beta"]
    idata["posterior"]["beta"] = beta.copy(data=idata.fit.mean_vector.values.reshape(beta.shape))
    return idata


def by_prediction(idata, model, before, after):
    a, b = (pml.predict_proba(idata, X, model=model, return_draws=True) for X in (before, after))
    return (b - a).mean("observation")


def test_gini_coefficient_matches_quadrature():
    incomes = np.random.default_rng(0).lognormal(0, 0.8, 25)
    with pm.Model() as model:
        pm.LogNormal("income", 0, pm.HalfNormal("sigma", 2), observed=incomes)
    idata = fit(model)
    derived = pml.add_derived(
        idata,
        gini=lambda p: 2 * stats.norm.cdf(p["sigma"] / np.sqrt(2)) - 1,
        percent=lambda p: 100 * p["gini"],
    )
    sigma = np.linspace(0.2, 3, 2000)
    log_density = stats.lognorm.logpdf(incomes[:, None], sigma).sum(axis=0) - sigma**2 / 8
    assert_matches_grid(flat(derived, "gini"), special.erf(sigma / 2), log_density)
    np.testing.assert_array_equal(flat(derived, "percent"), 100 * flat(derived, "gini"))
    assert "gini" not in idata.posterior
    assert derived.fit.identical(idata.fit)
    assert derived.posterior.attrs == idata.posterior.attrs
    with pytest.raises(ValueError, match="mean must have a value for each"):
        pml.add_derived(idata, mean=lambda p: p["sigma"].mean("draw"))


def test_function_of_a_selected_element():
    idata = fit(pml.logistic_model(*logistic_data(80, 2)))
    derived = pml.add_derived(idata, ratio=lambda p: np.exp(p["beta"].sel(feature="x1")))
    np.testing.assert_allclose(flat(derived, "ratio"), np.exp(flat(idata, "beta")[:, 2]))
    assert derived.posterior["beta"].identical(idata.posterior["beta"])


@pytest.mark.parametrize("link", ["logistic", "probit"])
@pytest.mark.parametrize("formula", [False, True])
def test_marginal_effects_match_statsmodels(births, link, formula):
    text = "low ~ age + lwt + smoke"
    data = (text, births) if formula else (births[["age", "lwt", "smoke"]], births["low"])
    model = getattr(pml, f"{link}_model")(*data, prior_precision=0)
    theirs = (smf.probit if link == "probit" else smf.logit)(text, births).fit(disp=0)
    theirs = theirs.get_margeff(dummy=True)
    effects = pml.marginal_effects(at_mode(model), model=model)
    np.testing.assert_allclose(effects["mean"], theirs.margeff, rtol=1e-4)
    spread = pml.marginal_effects(fit(model, "normal"), model=model)["sd"]
    np.testing.assert_allclose(spread, theirs.margeff_se, rtol=0.1)


def test_softmax_matches_statsmodels(births):
    births = births.assign(code=pd.factorize(births["race"], sort=True)[0])
    theirs = smf.mnlogit("code ~ age + lwt", births).fit(disp=0)
    model = pml.softmax_model(births[["age", "lwt"]], births.race, baseline="b", prior_precision=0)
    idata = at_mode(model)
    effects = pml.marginal_effects(idata, model=model)
    assert effects.index[:3].tolist() == [("age", "per unit", label) for label in "abc"]
    np.testing.assert_allclose(effects["mean"], theirs.get_margeff().margeff.ravel(), rtol=1e-3)
    b, c = theirs.params.loc["age"]
    ratios = pml.odds_ratios(idata, model=model, columns="age")["median"]
    np.testing.assert_allclose(np.log(ratios), [-b, c - b], rtol=1e-3)


def test_effects_run_through_interactions_and_splines(births):
    model = pml.logistic_model("low ~ bs(age, df=4) + np.log(lwt) * race + smoke", births)
    idata = fit(model, "normal", draws=50)
    rows = births[births["age"].between(15, 40)]
    effects = pml.marginal_effects(idata, rows, model=model, ci_prob=0.8)
    for key, before, after, size in [
        (("age", "per unit"), rows["age"] - 0.005, rows["age"] + 0.005, 0.01),
        (("lwt", "per unit"), rows["lwt"] - 0.005, rows["lwt"] + 0.005, 0.01),
        (("race", "c vs a"), "a", "c", 1),
    ]:
        frames = (rows.assign(**{key[0]: value}) for value in (before, after))
        draws = by_prediction(idata, model, *frames).sel({"class": 1}).values / size
        expected = [draws.mean(), draws.std(), *np.quantile(draws, [0.1, 0.9])]
        np.testing.assert_allclose(effects.loc[(*key, 1)], expected, rtol=1e-3)
    # The youngest and oldest rows sit on the spline's bounds.
    assert np.isfinite(pml.marginal_effects(idata, model=model)).all(axis=None)


def test_odds_ratios_of_plain_and_interacting_columns(births):
    model = pml.logistic_model("low ~ age + race + lwt * smoke", births)
    idata = fit(model, "normal")
    beta = dict(zip(model.coords["feature"], flat(idata, "beta").T, strict=True))
    ratios = pml.odds_ratios(
        idata, model=model, columns={"age": (20, 30), "race": None, "lwt": None}
    )
    expected = [
        10 * beta["age"],
        beta["race[T.b]"],
        beta["race[T.c]"],
        beta["lwt"] + births["smoke"].mean() * beta["lwt:smoke"],
    ]
    quantiles = np.quantile(expected, [0.5, 0.05, 0.95], axis=1).T
    np.testing.assert_allclose(np.log(ratios), quantiles, rtol=1e-6)
    assert ratios.index.get_level_values("change")[:3].tolist() == ["30 vs 20", "b vs a", "c vs a"]


def test_groups_offsets_and_trials():
    herds = table("lme4", "cbpp").assign(exposure=lambda d: np.log(d["size"]) / 5)
    model = pml.logistic_model(
        "incidence ~ C(period)", herds, trials="size", groups="herd", offset="exposure"
    )
    idata = fit(model, draws=100)
    animals = herds.loc[herds.index.repeat(herds["size"])].reset_index(drop=True)
    expected = by_prediction(idata, model, animals.assign(period=1), animals.assign(period=4))
    found = pml.marginal_effects(idata, model=model).loc[("period", "4 vs 1", 1), "mean"]
    assert found == pytest.approx(float(expected.sel({"class": 1}).mean()))


def test_generative_model():
    iris = table("datasets", "iris")
    X = iris[["Sepal.Length", "Sepal.Width"]]
    model = pml.generative_model(X, iris["Species"], covariance="diagonal")
    idata = fit(model, "normal", draws=20)
    step = np.array([0, 1e-4])
    expected = by_prediction(idata, model, X - step, X + step).mean(("chain", "draw")) / 2e-4
    found = pml.marginal_effects(idata, model=model, columns=["Sepal.Width"])
    np.testing.assert_allclose(found["mean"], expected, rtol=1e-4)


def test_sparse_is_the_same_as_dense():
    X, y = logistic_data(200, 3)
    X[:, 0] = X[:, 0] > 0
    dense, thin = pml.logistic_model(X, y), pml.logistic_model(sparse.csr_matrix(X), y)
    idata = fit(dense, "normal", draws=20)
    for function in (pml.marginal_effects, pml.odds_ratios):
        pd.testing.assert_frame_equal(function(idata, model=dense), function(idata, model=thin))


def test_many_rows_in_bounded_memory_even_when_few_carry_the_effect():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200_000, 2)), columns=["a", "b"])
    data["rare"] = (rng.random(len(data)) < 0.0005) * 1.0
    data["y"] = rng.logistic(size=len(data)) < data["a"] + data["b"] * data["rare"] - 2
    model = pml.logistic_model("y ~ a + b:rare", data)
    idata = fit(model, "normal")
    tracemalloc.start()
    pml.marginal_effects(idata, model=model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * len(data) * 4000 * 8
    few = xr.DataTree.from_dict({"posterior": idata.posterior.dataset.isel(draw=slice(40))})
    quick, exact = (pml.marginal_effects(few, model=model, max_rows=n) for n in (5000, None))
    assert (quick - exact).div(exact["sd"], axis=0).abs().max(axis=None) < 0.1


def test_a_step_that_no_row_is_on_is_not_reported_as_no_effect(births):
    model = pml.logistic_model("low ~ I(age > 25.5)", births)
    idata = fit(model, "normal", draws=50)
    with pytest.raises(ValueError, match="jumps"):
        pml.odds_ratios(idata, model=model)
    ratio = pml.odds_ratios(idata, model=model, columns={"age": (20, 30)})["median"].item()
    assert np.log(ratio) == pytest.approx(np.median(flat(idata, "beta")[:, 1]))


def test_bad_input(births):
    model = pml.probit_model("low ~ I(age > 25) + lwt", births)
    idata = fit(model, "normal", draws=5)
    with pytest.raises(ValueError, match="no odds ratios"):
        pml.odds_ratios(idata, model=model)
    for options, message in [
        ({}, "jumps, so 'age' has no effect per unit"),
        ({"columns": ["weight"]}, "'weight' is not a predictor"),
        ({"columns": {"age": 30}}, "Give two values"),
        ({"ci_prob": 90}, "ci_prob"),
        ({"max_rows": 0}, "max_rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            pml.marginal_effects(idata, model=model, **options)
