import numpy as np
import pymc as pm
import pytest
from oracles import assert_matches_grid, flat, logistic_data, table
from scipy import sparse, special, stats

import pymc_laplace as pml


def run(model, draws, step=None):
    """Drive the step by hand, which saves `pm.sample`'s compilation."""
    step = step or pml.AlbertChib(model=model)
    step.setup_chain(np.random.default_rng(0), 0, draws)
    point, beta = {"beta": np.zeros(len(model.coords["feature"]))}, []
    for _ in range(draws):
        point, _ = step.step(point)
        beta.append(point["beta"])
    return np.array(beta), point


def test_agrees_with_nuts_across_processes():
    births = table("MASS", "birthwt")
    data = "low ~ age + lwt + C(race) + smoke", births
    options = {"draws": 3000, "chains": 2, "random_seed": 0, "quiet": True}
    with pml.probit_model(*data, latent=True):
        gibbs = pm.sample(step=pml.AlbertChib(), tune=100, cores=2, mp_ctx="spawn", **options)
    nuts = pm.sample(model=pml.probit_model(*data), cores=1, **options)
    errors = pml.compare_posteriors({"gibbs": gibbs}, nuts)
    assert errors["mean_error"].abs().max() < 0.1
    assert (errors["sd_ratio"] - 1).abs().max() < 0.1
    assert ((flat(gibbs, "z") > 0) == (births["low"].to_numpy() == 1)).all()
    assert not np.array_equal(*gibbs.posterior["beta"].values)


@pytest.mark.parametrize("kind", ["correlated", "flat", "sparse"])
def test_matches_quadrature_with_an_offset(kind):
    X, y = logistic_data(40, 1)
    offset, mean, covariance = np.linspace(-1, 0.5, 40), [1, -0.5], [[0.2, 0.1], [0.1, 0.3]]
    prior = {"prior": pm.MvNormal.dist(np.array(mean), np.array(covariance))}
    prior = {"prior_precision": 0} if kind == "flat" else prior
    predictors = sparse.csr_matrix(X) if kind == "sparse" else X
    beta, _ = run(pml.probit_model(predictors, y, latent=True, offset=offset, **prior), 8000)
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 161)] * 2), axis=-1)
    eta = grid[..., :1] + grid[..., 1:] * X[:, 0] + offset
    log_density = special.log_ndtr((2 * y - 1) * eta).sum(axis=-1)
    if kind != "flat":
        log_density += stats.multivariate_normal(mean, covariance).logpdf(grid)
    for axis in range(2):
        assert_matches_grid(beta[100:, axis], grid[..., axis], log_density)


def test_is_exact_forty_sd_into_the_tails():
    y, offset = np.array([1, 0, 1]), np.array([-40.0, 45.0, -60.0])
    model = pml.probit_model(np.empty((3, 0)), y, latent=True, offset=offset, prior_precision=1)
    beta, point = run(model, 4000)
    grid = np.linspace(0, 30, 3000)
    log_density = special.log_ndtr((2 * y - 1) * (grid[:, None] + offset)).sum(axis=1) - grid**2 / 2
    assert_matches_grid(beta[100:, 0], grid, log_density)
    assert all(np.isfinite(values).all() for values in point.values())


def test_follows_set_data():
    X, y = logistic_data(50, 1)
    model = pml.probit_model(X, y, latent=True)
    step = pml.AlbertChib(model=model)
    pm.set_data({"y_data": 1 - y}, model=model)
    np.testing.assert_allclose(
        run(model, 5, step)[0], run(pml.probit_model(X, 1 - y, latent=True), 5)[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent": False}, r"latent=True"),
        ({"groups": np.arange(30) % 3}, "group effects"),
        ({"prior": pm.StudentT.dist(100)}, "normal or flat prior"),
        ({"prior": pm.Laplace.dist(0, 1)}, "normal or flat prior"),
        ({"prior": pm.HalfNormal.dist()}, "normal or flat prior"),
        ({"prior_precision": 0}, "'x1' is collinear"),
    ],
)
def test_refuses_what_it_cannot_sample(options, message):
    X, y = logistic_data(30, 1)
    model = pml.probit_model(np.hstack([X, X]), y, **{"latent": True} | options)
    with pytest.raises(ValueError, match=message):
        pml.AlbertChib(model=model)


def test_refuses_an_extended_model():
    with pml.probit_model(*logistic_data(30, 1), latent=True) as model:
        pm.Potential("penalty", -abs(model["beta"]).sum())
        with pytest.raises(ValueError, match="would ignore 'penalty'"):
            pml.AlbertChib()
