"""A call to `pm.sample` keeps working with `laplace_fit` in its place."""

import inspect
import logging
import warnings

import numpy as np
import pymc as pm
import pytest
from oracles import fit
from scipy import stats

import pymc_laplace as pml
from pymc_laplace import fit as fit_module

Y = np.random.default_rng(0).normal(1, 2, 20)


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"case": range(100, 120)}) as model:
        y, sigma = pm.Data("y_data", Y, dims="case"), pm.HalfNormal("sigma", 3)
        mu = pm.Normal("mu", y.mean(), 10, shape=2)
        pm.Normal("y", mu.sum(), sigma, observed=y, dims="case")
    return model


def test_every_argument_of_pm_sample_is_taken_at_its_default(model):
    parameters = inspect.signature(pm.sample).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    result = pml.laplace_fit(**defaults | {"model": model})
    assert dict(result["posterior"].sizes) == {"chain": 4, "draw": 1000, "mu_dim_0": 2}


def test_draws_can_come_first_and_seeds_and_starts_by_chain(model):
    results = [
        pml.laplace_fit(30, model=model, chains=2, random_seed=[1, 2], initvals=[{"sigma": 2}] * 2)
        for _ in range(2)
    ]
    assert results[0]["posterior"]["sigma"].shape == (2, 30)
    assert results[0]["posterior"]["sigma"].equals(results[1]["posterior"]["sigma"])


def test_an_argument_without_effect_is_explained(model, caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        pml.laplace_fit(model, draws=10, tune=500, nuts={"max_treedepth": 12})
    assert "tune has no effect: the fit warms up" in caplog.text
    assert "max_treedepth" in caplog.text


@pytest.mark.parametrize("given", [{"target_accept": 0.93}, {"nuts": {"target_accept": 0.93}}])
def test_target_accept_and_cores_reach_the_fit(model, given, monkeypatch):
    seen = {}
    fit_model, limit_cores = fit_module.fit_model, fit_module.limit_cores
    monkeypatch.setattr(fit_module, "fit_model", lambda m, **k: seen.update(k) or fit_model(m, **k))
    monkeypatch.setattr(fit_module, "limit_cores", lambda n: seen.update(n=n) or limit_cores(n))
    fit(model, draws=10, cores=1, **given)
    assert (seen["target_accept"], seen["n"]) == (0.93, 1)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"return_inferencedata": False}, ValueError, "no MultiTrace"),
        ({"callback": print}, ValueError, "cannot honour callback"),
        ({"target_accept": 95}, ValueError, "between 0 and 1"),
        ({"cores": 0}, ValueError, "cores is 0"),
        ({"idata_kwargs": {"loglik": True}}, ValueError, "takes .*log_likelihood"),
        ({"idata_kwargs": {"log_likelihood": ["mu"]}}, ValueError, r"some of \['y'\]"),
        ({"chain": 2}, TypeError, "Did you mean 'chains'"),
        ({"omit_offsets": False}, TypeError, "for Bambi models"),
    ],
)
def test_what_cannot_be_honoured_says_why(model, given, error, message):
    with pytest.raises(error, match=message):
        fit(model, **given)


def test_idata_kwargs_add_densities_and_transformed_values(model):
    asked = {"log_likelihood": True, "log_prior": ["sigma"], "include_transformed": True}
    result = fit(model, draws=10, idata_kwargs=asked)
    mu, sigma = result["posterior"]["mu"].to_numpy(), result["posterior"]["sigma"].to_numpy()
    expected = stats.norm(mu.sum(axis=-1)[..., None], sigma[..., None]).logpdf(Y)
    np.testing.assert_allclose(result["log_likelihood"]["y"], expected)
    assert result["log_likelihood"]["case"][0] == 100
    assert list(result["log_prior"]) == ["sigma"]
    np.testing.assert_allclose(result["log_prior"]["sigma"], stats.halfnorm(0, 3).logpdf(sigma))
    np.testing.assert_allclose(result["posterior"]["sigma_log__"], np.log(sigma))


def test_idata_kwargs_label_dims_and_work_beside_var_names(model):
    asked = {"log_likelihood": True, "dims": {"mu": ["half"]}, "coords": {"half": ["a", "b"]}}
    result = fit(model, draws=10, var_names=["mu"], idata_kwargs=asked)
    assert list(result["posterior"]) == ["mu"]
    assert result["posterior"]["mu"].sel(half="b").shape == (4, 10)
    assert result["log_likelihood"]["y"].shape == (4, 10, 20)


def test_observed_data_that_the_model_reads_is_also_constant_data(model):
    result = fit(model, draws=10)
    assert list(result["constant_data"]) == ["y_data"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*implicitly frozen")
        pm.sample_posterior_predictive(
            result, model, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
        )
