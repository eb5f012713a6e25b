"""The shortcuts for many rows agree with scoring every row under every draw."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pymc_laplace as pml

BUILDS = [
    (pml.logistic_model, 2, {}),
    (pml.logistic_model, 2, {"baseline": 1, "offset": "o"}),
    (pml.probit_model, 2, {}),
    (pml.softmax_model, 4, {}),
    (pml.ordinal_model, 4, {"link": "probit"}),
]


def skewed_fit(build, classes, options, terms, sd, seed):
    """Return rows with outliers and a rare level, a model, and skewed, correlated draws."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.standard_t(5, size=(6000, 3)), columns=["a", "b", "o"])
    frame["g"] = rng.choice(list("pqr"), 6000, p=[0.6, 0.39, 0.01])
    model = build(f"y ~ {terms}", frame.assign(y=rng.integers(classes, size=6000)), **options)
    dims = model.named_vars_to_dims["beta"]
    coords = {dim: list(model.coords[dim]) for dim in dims}
    noise = rng.gamma(30, size=(1, 800, *map(len, coords.values()))) / np.sqrt(30) - np.sqrt(30)
    noise += 0.5 * noise[:, :, :1]
    noise[:, :, [name.startswith("g[T.r]") for name in coords["feature"]]] *= 10
    beta = rng.normal(0, 0.7, size=noise.shape[2:]) + sd * noise
    posterior = xr.Dataset({"beta": (("chain", "draw", *dims), beta)}, coords)
    if "cutpoints" in model.named_vars:
        cutpoints = np.arange(3) + sd * rng.normal(size=(1, 800, 3))
        posterior["cutpoints"] = ("chain", "draw", "cutpoint"), cutpoints
        posterior["cutpoint"] = list(model.coords["cutpoint"])
    return frame, model, posterior


@pytest.mark.parametrize("sd", [0.02, 0.1, 0.25])
@pytest.mark.parametrize(("build", "classes", "options"), BUILDS)
def test_probabilities_are_within_a_thousandth(build, classes, options, sd):
    frame, model, posterior = skewed_fit(build, classes, options, "a + b + g", sd, seed=0)
    rows = np.r_[:500, np.flatnonzero(frame["g"] == "r")]
    draws = pml.predict_proba(posterior, frame.iloc[rows], model=model, return_draws=True).values[0]
    found = pml.predict_proba(posterior, frame, model=model)
    np.testing.assert_allclose(found[rows], draws.mean(axis=0), atol=1e-3, rtol=0)
    np.testing.assert_allclose(found.sum("class"), 1)
    if classes == 2:
        found = pml.predict_proba(posterior, frame, model=model, ci_prob=0.9)[rows]
        ends = np.quantile(draws, [0.05, 0.95], axis=0)
        np.testing.assert_allclose([found["lower"], found["upper"]], ends, atol=1e-3, rtol=0)


@pytest.mark.parametrize("terms", ["a + b + g", "a * g + I(b**2) + b"])
@pytest.mark.parametrize(("build", "classes", "options"), BUILDS[1:3])
def test_effects_are_within_a_few_percent_of_an_sd(build, classes, options, terms):
    _, model, posterior = skewed_fit(build, classes, options, terms, 0.008, seed=1)
    exact, found = (pml.marginal_effects(posterior, model=model, max_rows=n) for n in (None, 5999))
    assert 0 < (found - exact).abs().div(exact["sd"], axis=0).max(axis=None) < 0.03
