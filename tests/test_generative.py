import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse, special, stats

import pymc_laplace as pml

KINDS = ["shared", "diagonal", "full"]


def gaussian_classes(rows=90, width=3, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % classes
    X = rng.normal(size=(rows, width)) @ rng.normal(size=(width, width)) * (1 + y[:, None] / 2)
    return X + y[:, None], y


def evaluate(model, names, seed=1):
    """Return the observed terms' log density and some variables at a random point."""
    rng = np.random.default_rng(seed)
    point = {k: rng.normal(0, 0.3, v.shape) for k, v in model.initial_point().items()}
    outputs = [model.datalogp, *model.replace_rvs_by_values([model[name] for name in names])]
    function = model.compile_fn(
        outputs, inputs=model.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    return function(point)


def covariances(kind, spread, classes):
    if kind == "diagonal":
        return [np.diag(sigma**2) for sigma in spread]
    return spread if kind == "full" else [spread] * classes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("pointwise", "width"), [(True, 3), (False, 3), (True, 1)])
def test_density_and_predictions_are_those_of_gaussian_classes(kind, pointwise, width):
    X, y = gaussian_classes(width=width)
    model = pml.generative_model(X, y, covariance=kind, pointwise=pointwise)
    names = ["shares", "mu", "sigma" if kind == "diagonal" else "covariance"]
    logp, *values = evaluate(model, names)
    shares, mu, spread = values
    pairs = zip(mu, covariances(kind, spread, 3), strict=True)
    joint = np.log(shares) + np.array([stats.multivariate_normal(*p).logpdf(X) for p in pairs]).T
    assert logp == pytest.approx(joint[np.arange(len(y)), y].sum(), rel=1e-10)

    variables = {
        name: (("chain", "draw", *model.named_vars_to_dims[name]), value[None, None])
        for name, value in zip(names, values, strict=True)
    }
    posterior = xr.Dataset(variables, {k: list(v) for k, v in model.coords.items() if v})
    predicted = pml.predict_proba(posterior, X, model=model)
    np.testing.assert_allclose(predicted, special.softmax(joint, axis=1), rtol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_units_and_sparsity_change_the_density_only_by_the_jacobian(kind):
    X, y = gaussian_classes()
    units = np.array([1e6, 1e-6, 3])
    (plain,) = evaluate(pml.generative_model(sparse.csr_array(X), y, covariance=kind), [])
    (scaled,) = evaluate(pml.generative_model((X + 2000) * units, y, covariance=kind), [])
    assert scaled + len(y) * np.log(units).sum() == pytest.approx(plain, rel=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_posterior_is_the_conjugate_one(kind):
    X, y = gaussian_classes()
    idata = pml.laplace_fit(pml.generative_model(X, y, covariance=kind), random_seed=0, quiet=True)
    posterior = idata.posterior.to_dataset().mean(("chain", "draw"))
    scatter = np.array([np.cov(X[y == k].T, bias=True) * 30 for k in range(3)])
    prior = np.diag(scatter.sum(axis=0).diagonal() / 90)
    # The mean of an inverse Wishart with d + 2 + n degrees of freedom.
    expected = (prior + scatter.sum(axis=0)) / 91 if kind == "shared" else (prior + scatter) / 31
    variances = np.diagonal(expected, axis1=-2, axis2=-1)
    if kind == "diagonal":
        found = (idata.posterior["sigma"] ** 2).mean(("chain", "draw"))
        np.testing.assert_allclose(found, variances, rtol=0.03)
    else:
        scale = np.sqrt(variances[..., None] * variances[..., None, :])
        np.testing.assert_allclose(posterior["covariance"] / scale, expected / scale, atol=0.03)
    error = posterior["mu"] - np.array([X[y == k].mean(axis=0) for k in range(3)])
    assert np.abs(error / np.sqrt(variances / 30)).max() < 0.1
    np.testing.assert_allclose(posterior["shares"], 1 / 3, atol=0.005)


def test_shared_covariance_gives_the_logistic_curve():
    rng = np.random.default_rng(0)
    y = rng.random(200) < 0.3
    model = pml.generative_model(rng.normal(1 + 2 * y, 1.5), y)
    idata = pml.laplace_fit(model, draws=100, random_seed=0, quiet=True)
    grid = np.linspace(-3, 7, 11)
    draws = pml.predict_proba(idata, grid, model=model, return_draws=True)

    posterior = idata.posterior
    mu0, mu1 = np.moveaxis(posterior["mu"].values, 2, 0)
    variance, share = posterior["covariance"].values[..., 0], posterior["shares"].values[..., 1:]
    slope = (mu1 - mu0) / variance
    intercept = (mu0**2 - mu1**2) / (2 * variance) + special.logit(share)
    np.testing.assert_allclose(draws[..., 1], special.expit(intercept + slope * grid), rtol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_simulated_rows_have_their_class_moments(kind):
    X, y = gaussian_classes(rows=30_000, width=2)
    model = pml.generative_model(X, y, covariance=kind, pointwise=True)
    names = ["X", "mu", "sigma" if kind == "diagonal" else "covariance"]
    rows, mu, spread = pm.draw([model[n] for n in names], random_seed=0, mode="FAST_COMPILE")
    for k, covariance in enumerate(covariances(kind, spread, 3)):
        whitened = np.linalg.solve(np.linalg.cholesky(covariance), (rows[y == k] - mu[k]).T)
        np.testing.assert_allclose(whitened @ whitened.T / 10_000, np.eye(2), atol=0.05)


def test_bad_input_is_named():
    X, y = gaussian_classes()
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="'colour' is categorical"):
        pml.generative_model(frame.assign(colour=["red", "blue"] * 45), y)
    with pytest.raises(ValueError, match="'leak' does not vary within any class"):
        pml.generative_model(frame.assign(leak=y * 0.1), y)
    with pytest.raises(ValueError, match="covariance must be one of"):
        pml.generative_model(X, y, covariance="tied")
    with pytest.raises(ValueError, match="covariance='diagonal'"):
        pml.generative_model(np.tile(X, 1000), y)
    with pytest.raises(ValueError, match="concentration"):
        pml.generative_model(X, y, concentration=[1, 2])
