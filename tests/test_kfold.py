"""K-fold cross-validation against closed forms."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from oracles import fit, table
from scipy import stats

import pymc_laplace as pml

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(6), 5)
Y = RNG.normal(size=6)[GROUP] + RNG.normal(size=30)


def gaussian_groups():
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("mu"), 1, shape=6)
        pm.Normal("y", effects[pm.Data("group", GROUP)], 1, observed=Y)
    return model


def exact_predictions(folds):
    """Condition the joint normal of the observations on those of the other folds."""
    covariance = 1 + (GROUP[:, None] == GROUP) + np.eye(len(Y))
    result = np.empty(len(Y))
    for fold in np.unique(folds):
        held, kept = folds == fold, folds != fold
        gain = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[np.ix_(kept, held)]).T
        variance = np.diag(covariance[np.ix_(held, held)] - gain @ covariance[np.ix_(kept, held)])
        result[held] = stats.norm(gain @ Y[kept], np.sqrt(variance)).logpdf(Y[held])
    return result


@pytest.mark.parametrize("by", [None, "group", [f"clinic {i}" for i in GROUP]])
def test_held_out_rows_and_groups_match_the_closed_form(by):
    found = pml.kfold(gaussian_groups(), folds=3, by=by, random_seed=0)
    folds = found.elpd_i["fold"].to_numpy()
    assert np.bincount(folds).tolist() == [10, 10, 10]
    assert (pd.Series(folds).groupby(GROUP).nunique() == 1).all() == (by is not None)
    exact = exact_predictions(folds)
    np.testing.assert_allclose(found.elpd_i, exact, atol=0.12)
    assert found.se == pytest.approx(np.sqrt(30) * exact.std(ddof=1), rel=0.05)


def test_given_folds_are_used_and_the_model_is_left_as_it_was():
    model, folds = gaussian_groups(), np.arange(30) % 2
    before = fit(model, draws=10)["posterior"]
    with model:
        found = pml.kfold(folds=folds, random_seed=0)
    np.testing.assert_allclose(found.elpd_i, exact_predictions(folds), atol=0.12)
    assert fit(model, draws=10)["posterior"]["mu"].equals(before["mu"])


def test_the_other_observed_variable_stays_in_the_fit():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("old", rate, observed=[7, 9, 8])
        pm.Poisson("new", rate, observed=[3, 6])
    exact = stats.nbinom(2 + 24 + np.array([6, 3]), 5 / 6).logpmf([3, 6])
    found = pml.kfold(model, var_name="new", random_seed=0)
    assert found.n_folds == 2
    np.testing.assert_allclose(found.elpd_i, exact, atol=0.04)


def test_a_held_out_row_puts_no_bound_on_the_parameters():
    y = np.array([1.0, 2.0, 2.5, 3.0])
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 3, 2.5, initval=4), observed=y)
    # Without the last row the posterior is Pareto(6, 2.5).
    exact = np.log(6 / 7 * 2.5**6 / 3.0**7)
    assert pml.kfold(model, random_seed=0).elpd_i[3] == pytest.approx(exact, abs=0.1)


def test_it_agrees_with_loo_and_feeds_compare():
    pima = table("MASS", "Pima.tr")
    models = {x: pml.logistic_model(f"type ~ {x}", pima) for x in ("bp", "glu + bmi")}
    scores = {name: pml.kfold(model, random_seed=0) for name, model in models.items()}
    assert list(az.compare(scores).index) == ["glu + bmi", "bp"]
    expected = pml.loo(fit(models["bp"]), models["bp"])
    assert abs(scores["bp"].elpd - expected.elpd) < 1.5


def test_the_copies_of_a_weighted_row_go_to_different_folds():
    cells = pd.DataFrame({"x": [0, 0, 1, 1, 1], "y": [0, 1, 0, 1, 1], "n": [30, 10, 12, 28, 0]})
    found = pml.kfold(pml.logistic_model("y ~ x", cells, weights="n"), folds=4, random_seed=0)
    rows = cells.iloc[found.elpd_i["row"]].reset_index(drop=True)
    assert len(rows) == found.n_data_points == 80
    folds = found.elpd_i["fold"].to_numpy()
    expected = pml.kfold(pml.logistic_model("y ~ x", rows), folds=folds, random_seed=0)
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i, atol=0.03)


def test_an_observation_that_few_draws_predict_is_reported():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 10), 1, observed=[0.0, 0.1, 30.0])
    with pytest.warns(pml.LaplaceWarning, match="so unlikely"):
        assert pml.kfold(model, random_seed=0).warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"by": "clinic"}, "not among 'group'"),
        ({"by": [1, 2]}, "each of the 30 rows"),
        ({"by": [None, *GROUP[1:]]}, "missing at row 0"),
        ({"by": np.zeros(30)}, "falls in one fold"),
        ({"by": GROUP, "folds": GROUP}, "leave by out"),
    ],
)
def test_bad_folds_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pml.kfold(gaussian_groups(), **options)


@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda rows: pml.ordinal_model("ptl ~ lwt", rows),
        lambda rows: pml.probit_model("low ~ lwt", rows, latent=True),
        lambda rows: pml.softmax_model("race ~ lwt", rows),
        lambda rows: pml.generative_model("low ~ lwt + age", rows, pointwise=False),
    ],
    ids=["ordinal", "latent", "softmax", "generative"],
)
def test_a_builders_fold_is_predicted_as_by_a_fit_to_the_rest(build):
    births = table("MASS", "birthwt").assign(ptl=lambda rows: rows["ftv"].clip(0, 2))
    found = pml.kfold(build(births), folds=np.arange(189) % 2, random_seed=0)
    model = build(births[1::2])
    p = pml.predict_proba(fit(model), births[::2]).to_numpy()
    codes = build(births).laplace_blueprint.snapshot.arrays["y"][::2]
    np.testing.assert_allclose(found.elpd_i[::2], np.log(p[np.arange(95), codes]), atol=0.08)


def test_a_builders_groups_are_predicted_as_new_ones():
    women = table("mlmRev", "Contraception").query("district <= 12").reset_index(drop=True)
    formula = "use ~ urban + (1 + urban | district)"
    found = pml.kfold(pml.logistic_model(formula, women), folds=2, by="district", random_seed=0)
    held = found.elpd_i["fold"].to_numpy() == 0
    assert set(women["district"][held]).isdisjoint(women["district"][~held])
    p = pml.predict_proba(fit(pml.logistic_model(formula, women[~held])), women[held]).to_numpy()
    expected = np.log(np.where(women["use"][held] == "Y", p[:, 1], p[:, 0]))
    np.testing.assert_allclose(found.elpd_i[held], expected, atol=0.08)


def test_rows_that_another_variable_depends_on_are_refused():
    with pm.Model() as model:
        dose = pm.Normal("dose", pm.Normal("mu"), observed=GROUP)
        pm.Normal("response", dose * pm.Normal("slope"), observed=Y)
    with pytest.raises(ValueError, match="'response' depends on 'dose'"):
        pml.kfold(model, var_name="dose")
