"""What a fit returns and says, and how ArviZ and PyMC take it."""

import logging
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from oracles import fit, flat, logistic_data, table

import pymc_laplace as pml


@pytest.fixture(scope="module")
def cars():
    frame = table("datasets", "cars")
    with pm.Model(coords={"term": ["level", "slope"], "car": frame.index}) as model:
        speed = pm.Data("speed", frame.speed, dims="car")
        beta = pm.Normal("beta", 0, 50, dims="term")
        mean = pm.Deterministic("mean", beta[0] + beta[1] * speed, dims="car")
        pm.Normal("y", mean, pm.HalfNormal("sigma", 30), observed=frame.dist, dims="car")
    return model


def test_the_layout_is_that_of_pm_sample(cars):
    ours = fit(cars, draws=50, chains=2)
    theirs = pm.sample(
        50, tune=50, chains=2, model=cars, quiet=True, compute_convergence_checks=False
    )
    for group in ("observed_data", "constant_data"):
        xr.testing.assert_equal(ours[group].to_dataset(), theirs[group].to_dataset())
    names = ["beta", "sigma", "mean"]
    xr.testing.assert_equal(
        *(xr.zeros_like(r.posterior.to_dataset()[names]) for r in (ours, theirs))
    )
    assert list(ours.fit.rows) == ["beta[level]", "beta[slope]", "sigma_log__"]


@pytest.mark.parametrize("approximation", ["auto", "normal", "student_t"])
@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
def test_a_result_saves_and_its_seed_repeats_it(cars, approximation, tmp_path):
    result = fit(cars, approximation)
    result.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_identical(az.from_netcdf(tmp_path / "fit.nc").load(), result)
    xr.testing.assert_equal(fit(cars, approximation), result)
    assert not np.isin(
        flat(fit(cars, approximation, random_seed=2), "sigma"), flat(result, "sigma")
    ).any()


def test_a_result_in_the_first_format_still_opens():
    saved = az.from_netcdf(Path(__file__).parent / "formats" / "version_1.nc").load()
    model = pml.logistic_model("low ~ lwt + smoke", table("MASS", "birthwt"))
    fresh = fit(model, draws=50, chains=2)
    for group in saved.children:
        assert set(saved[group].variables) <= set(fresh[group].variables)
        assert set(saved[group].attrs) <= set(fresh[group].attrs)
    np.testing.assert_allclose(saved.fit.mean_vector, fresh.fit.mean_vector, rtol=1e-6)
    np.testing.assert_allclose(
        *(pml.predict_proba(r, model=model) for r in (saved, fresh)), atol=0.05
    )


def test_arviz_and_pymc_take_the_result(cars):
    result = fit(cars, draws=200)
    summary = az.summary(result, var_names=["beta", "sigma"], round_to="none")
    np.testing.assert_allclose(summary["mean"].iloc[2], flat(result, "sigma").mean())
    assert az.plot_dist(result, var_names="beta", backend="none").viz["plot"]["beta"].size == 2
    predicted = pm.sample_posterior_predictive(result, model=cars, progressbar=False, random_seed=0)
    residuals = predicted.posterior_predictive["y"] - result.posterior["mean"]
    assert abs((residuals / result.posterior["sigma"]).std() - 1) < 0.02
    pm.compute_log_likelihood(result, model=cars, progressbar=False)
    assert result.log_likelihood["y"].shape == (4, 200, 50)


def test_var_names_and_the_model_context(cars):
    with cars:
        assert list(fit(None, var_names=["mean"]).posterior.data_vars) == ["mean"]
    with pytest.raises(ValueError, match="'typo'"):
        fit(cars, var_names=["typo"])


def test_set_data_is_seen_by_the_next_fit():
    X, y = logistic_data(200, 2)
    model = pml.logistic_model(X, y, prior_precision=1)
    before = fit(model).fit.mean_vector
    pm.set_data({"X": -X}, model=model)
    np.testing.assert_allclose(fit(model).fit.mean_vector, before * [1, -1, -1])


@pytest.mark.parametrize(
    "options", [{"approximation": "t"}, {"space": "log"}, {"nu": 0}, {"draws": 0}, {"chains": 1.5}]
)
def test_bad_options_are_named(cars, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is"):
        pml.laplace_fit(cars, **options)


def pima():
    return pml.logistic_model(table("MASS", "Pima.tr"), "type")


def test_a_good_fit_says_one_line_and_warns_of_nothing(caplog):
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.INFO, "pymc"):
        result = pml.laplace_fit(pima(), random_seed=0)
    (line,) = caplog.messages
    assert result.fit.attrs["method"] in line
    assert f"Pareto k {float(result.fit.pareto_k):.2f}" in line


def test_a_poor_plain_approximation_warns_once_and_measures_its_error():
    with pytest.warns(pml.LaplaceWarning, match="'auto'") as caught:
        plain = fit(pima(), "normal")
    assert len(caught) == 1
    draws = flat(fit(pima(), draws=10_000), "beta")
    actual = (abs(draws.mean(axis=0) - plain.fit.mean_vector) / draws.std(axis=0)).max()
    assert abs(plain.fit.normal_mean_error - actual) < 0.06


def test_a_good_plain_approximation_is_kept_and_does_not_warn():
    model = pml.logistic_model(*logistic_data(200_000, 4))
    with warnings.catch_warnings(action="error"):
        assert fit(model, "normal").fit.normal_mean_error < 0.02
    assert fit(model).fit.attrs["method"] == "normal"
