"""Models that break other tools: each is fitted rightly or refused by name."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from oracles import (
    assert_close_to_posterior,
    assert_matches_distribution,
    assert_matches_grid,
    fit,
    flat,
    logistic_data,
    mode,
    sd,
)
from scipy import optimize, special, stats

import pymc_laplace as pml
from pymc_laplace import LaplaceError

pytestmark = pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")


@pytest.mark.parametrize("approximation", ["normal", "auto"])
def test_shapes_dims_and_coords(approximation):
    with pm.Model(coords={"row": ["a", "b"], "column": [10, 20, 30]}) as model:
        scalar = pm.HalfNormal("scalar")
        pm.Normal("single", shape=1)
        matrix = pm.Normal("matrix", dims=("row", "column"))
        pm.Normal("bare", shape=(2, 1))
        pm.Deterministic("sums", matrix.sum(axis=1) + scalar, dims="row")
        pm.Deterministic("positive", matrix > 0)
    posterior = fit(model, approximation, draws=1, chains=1).posterior
    assert {name: values.dims[2:] for name, values in posterior.data_vars.items()} == {
        "scalar": (),
        "single": ("single_dim_0",),
        "matrix": ("row", "column"),
        "bare": ("bare_dim_0", "bare_dim_1"),
        "sums": ("row",),
        "positive": ("positive_dim_0", "positive_dim_1"),
    }
    assert posterior["matrix"].shape == (1, 1, 2, 3)
    assert posterior["positive"].dtype == bool
    assert list(posterior.coords["column"]) == [10, 20, 30]
    np.testing.assert_allclose(
        posterior["sums"], posterior["matrix"].sum("column") + posterior["scalar"]
    )


def test_named_dimension_variables():
    y = np.array([[1.0, 2.0, 4.0], [0.0, -1.0, -2.0]])
    with pm.Model(coords={"group": ["a", "b"], "repeat": range(3)}) as model:
        mean = pmd.Normal("mean", 0, 2, dims="group")
        pmd.HalfNormal("spare", 1, dims="group")
        pmd.Deterministic("double", 2 * mean)
        pmd.Normal("y", mean, 1, observed=pmd.as_xtensor(y, dims=("group", "repeat")))
    result = fit(model)
    np.testing.assert_allclose(mode(result)[:2], y.sum(axis=1) / 3.25)
    assert result.posterior["double"].dims == ("chain", "draw", "group")
    assert_matches_distribution(flat(result, "spare"), stats.halfnorm())


def test_draws_satisfy_their_constraints():
    with pm.Model() as model:
        pm.Dirichlet("simplex", [2.0, 3.0, 4.0])
        pm.Normal("ordered", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
        pm.LKJCholeskyCov("chol", n=2, eta=3, sd_dist=pm.LogNormal.dist(0, 0.3))
        pm.ZeroSumNormal("balanced", shape=4)
        pm.Uniform("under", 0, pm.Gamma("bound", 8, 2))
    result = fit(model)
    np.testing.assert_allclose(flat(result, "simplex").sum(axis=1), 1)
    np.testing.assert_allclose(flat(result, "balanced").sum(axis=1), 0, atol=1e-12)
    assert (np.diff(flat(result, "ordered")) > 0).all()
    assert (flat(result, "under") < flat(result, "bound")).all()
    assert_matches_distribution(flat(result, "simplex"), stats.beta([2, 3, 4], [7, 6, 5]))
    assert_matches_distribution(flat(result, "chol_corr")[:, 0, 1], stats.beta(3, 3, -1, 2))
    assert_matches_distribution(flat(result, "under") / flat(result, "bound"), stats.uniform())


def test_order_of_declaration_changes_nothing():
    makers = {"p": lambda: pm.Dirichlet("p", [2.0, 3.0, 1.0]), "s": lambda: pm.Gamma("s", 3, 1)}
    fits = []
    for order in ("ps", "sp"):
        with pm.Model() as model:
            made = {name: makers[name]() for name in order}
            pm.Normal("y", made["p"], made["s"], observed=[1.0, 0.0, 0.4])
        fits.append(fit(model, "normal").fit.to_dataset().sortby(["rows", "columns"]))
    np.testing.assert_allclose(fits[0].mean_vector, fits[1].mean_vector, atol=1e-9)
    np.testing.assert_allclose(fits[0].covariance_matrix, fits[1].covariance_matrix, atol=1e-9)


def hand_written(X, y, prior=None):
    with pm.Model() as model:
        beta = prior("beta", shape=X.shape[1]) if prior else pm.Flat("beta", shape=X.shape[1])
        pm.Bernoulli("y", logit_p=pm.Data("X", X) @ beta, observed=y)
    return model


@pytest.mark.parametrize("approximation", ["normal", "auto"])
def test_units_and_origins_do_not_matter(approximation):
    X, y = logistic_data(300, 3)
    X = np.c_[np.ones(300), X]
    change = np.diag([1, 1e6, 1e-6, 5.0])
    change[0, 3] = 2010  # calendar years
    plain, raw = (fit(hand_written(design, y), approximation) for design in (X, X @ change))
    np.testing.assert_allclose(change @ mode(raw), mode(plain), rtol=1e-7)
    covariance = change @ raw.fit.covariance_matrix.to_numpy() @ change.T
    np.testing.assert_allclose(covariance, plain.fit.covariance_matrix, atol=1e-8)


def test_single_precision_data():
    X, y = logistic_data(300, 3)
    X = (X + np.array([0, 0, 2000])).astype("float32")
    single, double = (fit(pml.logistic_model(x, y), "normal") for x in (X, X.astype(float)))
    np.testing.assert_allclose(mode(single), mode(double), rtol=1e-7)
    np.testing.assert_allclose(sd(single), sd(double), rtol=1e-7)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_a_far_start_in_any_units(scale):
    y = scale * np.random.default_rng(0).normal(500, 3, 40)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
    np.testing.assert_allclose(mode(fit(model, "normal")), [y.mean(), np.log(y.std(ddof=1))])


def test_the_start_is_already_the_mode():
    with pm.Model() as model:
        pm.Normal("x", 0, [0.001, 30.0])
    np.testing.assert_allclose(sd(fit(model, "normal")), [0.001, 30], rtol=1e-6)


def test_the_gradient_is_not_finite_at_the_start():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Normal("y", pt.sqrt(((x - [0, 0]) ** 2).sum()) + x[0], 0.5, observed=3.0)
    np.testing.assert_allclose(mode(fit(model, "normal")), [24 / 17, 0], atol=1e-7)


def test_a_saddle_is_left_and_both_mirror_modes_are_drawn():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Normal("b"), 0.3, observed=2.0)
    np.testing.assert_allclose(np.abs(mode(fit(model, "normal"))), np.sqrt(2 - 0.09), rtol=1e-6)
    result = fit(model)
    a, b = np.ogrid[-6:6:801j, -6:6:801j]
    assert result.fit.modes == 2
    assert_matches_grid(flat(result, "a"), a, -(a**2 + b**2) / 2 - (a * b - 2) ** 2 / 0.18)


@pytest.mark.parametrize("seed", range(3))
def test_separated_modes_are_weighted_by_mass(seed):
    with pm.Model() as model:
        pm.NormalMixture("x", w=[0.2, 0.5, 0.3], mu=[-40, 3, 25], sigma=[0.1, 2, 0.5])
    result = fit(model, random_seed=seed)
    shares = np.histogram(flat(result, "x"), [-50, -20, 15, 50])[0] / 4000
    np.testing.assert_allclose(shares, [0.2, 0.5, 0.3], atol=0.01)
    assert abs(result.fit.log_evidence) < 0.05


def test_a_duplicated_column():
    X, y = logistic_data(2000, 1)
    X = np.c_[X, X]
    result = fit(pml.logistic_model(X, y, prior_precision=0.01), "normal")
    np.testing.assert_allclose(sd(result)[1:], 7.07, atol=0.005)
    with pytest.raises(LaplaceError, match=r"flat along beta\[\w+\], beta\[\w+\]\.") as caught:
        fit(pml.logistic_model(X, y, prior_precision=0))
    assert "ntercept" not in str(caught.value)


def test_complete_separation():
    x = np.array([-2.0, -1.0, -0.5, 0.5, 1.0, 2.0])
    result = fit(pml.logistic_model(x, x > 0, intercept=False, prior_precision=0.01))
    slope = np.linspace(-10, 70, 8001)
    density = special.log_expit(np.outer(np.abs(x), slope)).sum(axis=0) - slope**2 / 200
    assert_matches_grid(flat(result, "beta")[:, 0], slope, density)


@pytest.mark.parametrize("approximation", ["normal", "auto"])
@pytest.mark.parametrize("builder", [pml.logistic_model, pml.probit_model, pml.softmax_model])
@pytest.mark.parametrize("kind", ["complete", "quasi"])
def test_separation_under_a_flat_prior_names_the_column(kind, builder, approximation):
    import pandas as pd

    X, y = logistic_data(200, 2)
    frame = pd.DataFrame(X, columns=["age", "dose"])
    if builder is pml.softmax_model:
        y = np.where(frame.dose > 1, 2, y)
    separated = y == y.max()
    frame["marker"] = (
        separated + 0.1 * X[:, 0] ** 2 / 9 if kind == "complete" else separated & (X[:, 0] > 0)
    )
    with pytest.raises(LaplaceError, match="marker"):
        fit(builder(frame[["age", "marker"]], y, prior_precision=0), approximation)
    assert np.isfinite(flat(fit(builder(frame[["age", "marker"]], y), approximation), "beta")).all()


def test_softmax_with_no_baseline():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 200, p=[0.5, 0.3, 0.2])

    def build(prior):
        with pm.Model() as model:
            pm.Categorical(
                "y", logit_p=np.ones((200, 1)) @ prior("score", shape=(1, 3)), observed=y
            )
        return model

    draws = flat(fit(build(pm.Normal)), "score")[:, 0]
    assert_matches_distribution(draws.sum(axis=1), stats.norm(0, np.sqrt(3)))
    with pytest.raises(LaplaceError, match="flat along score"):
        fit(build(pm.Flat))


@pytest.mark.parametrize("style", ["builder", "invprobit"])
def test_a_mislabelled_probit_row_far_in_the_tail(style):
    x, y = np.array([40.0, 0.3, -0.2]), np.array([0, 1, 0])
    prior = pm.Normal.dist(1.16, 0.01)
    if style == "builder":
        model = pml.probit_model(x, y, intercept=False, prior=prior)
    else:
        with pm.Model() as model:
            p = pm.math.invprobit(x * pm.Normal("beta", 1.16, 0.01))
            pm.Bernoulli("y", p=p, observed=y)
    signed = (2 * y - 1) * x

    def slope(beta):
        mills = np.exp(stats.norm.logpdf(signed * beta) - special.log_ndtr(signed * beta))
        return signed @ mills - (beta - 1.16) / 1e-4

    best = optimize.brentq(slope, 0.5, 1.5, xtol=1e-13)
    result = fit(model, "normal")
    assert 39.9 < 40 * best < 40.1
    np.testing.assert_allclose(mode(result), best, rtol=1e-7)
    np.testing.assert_allclose(
        sd(result) ** -2, (slope(best - 1e-5) - slope(best + 1e-5)) / 2e-5, rtol=1e-6
    )


def test_a_mode_on_a_kink():
    with pm.Model() as model:
        pm.Normal("y", pm.Laplace("shrunk", 0, 0.3), 1, observed=0.8)
    with pytest.raises(LaplaceError, match="shrunk"):
        fit(model, "normal")
    x = np.linspace(-5, 5, 10001)
    assert_matches_grid(flat(fit(model), "shrunk"), x, -np.abs(x) / 0.3 - (x - 0.8) ** 2 / 2)


def test_a_mode_on_a_hard_boundary():
    with pm.Model() as model:
        x = pm.Normal("bounded", -0.5, 1, initval=1.0)
        pm.Potential("wall", pt.switch(x > 0, 0, -np.inf))
    with pytest.raises(LaplaceError, match="bounded"):
        fit(model, "normal")
    assert_matches_distribution(flat(fit(model), "bounded"), stats.truncnorm(0.5, np.inf, -0.5))


def test_a_hard_boundary_near_the_mode():
    with pm.Model() as model:
        x = pm.Normal("x", 1.2, 1)
        pm.Potential("wall", pt.switch(x > 0, 0, -np.inf))
    draws = flat(fit(model), "x")
    assert draws.min() > 0
    assert_matches_distribution(draws, stats.truncnorm(-1.2, np.inf, 1.2))


def test_no_second_derivative():
    y = np.minimum(np.random.default_rng(0).gamma(3, 1, 30), 4.0)
    with pm.Model() as model:
        lifetime = pm.Gamma.dist(pm.LogNormal("shape", 1, 1), 1)
        pm.Censored("y", lifetime, lower=None, upper=4.0, observed=y)

    def density(log_shape):
        gamma = stats.gamma(np.exp(log_shape))
        return np.where(y < 4, gamma.logpdf(y), gamma.logsf(4)).sum() - (log_shape - 1) ** 2 / 2

    result = fit(model, "normal")
    best = optimize.minimize_scalar(lambda v: -density(v), bracket=(0, 2), tol=1e-10).x
    curvature = (2 * density(best) - density(best - 1e-3) - density(best + 1e-3)) / 1e-6
    assert result.fit.attrs["hessian"] == "differenced gradient"
    np.testing.assert_allclose([*mode(result), *sd(result)], [best, curvature**-0.5], rtol=1e-5)


def test_models_without_a_smooth_density_are_refused():
    with pm.Model() as discrete:
        pm.Normal("y", pm.Bernoulli("switch", 0.5), observed=1.0)
    with pytest.raises(LaplaceError, match=r"switch.*[Mm]arginalise"):
        fit(discrete)
    with pm.Model() as batched:
        pm.Normal(
            "y", pm.Normal("mu"), observed=pm.Minibatch(np.zeros(50), batch_size=5), total_size=50
        )
    with pytest.raises(LaplaceError, match=r"y uses pm\.Minibatch"):
        fit(batched)
    with pm.Model() as empty:
        pm.Normal("y", observed=1.0)
    with pytest.raises(LaplaceError, match="no free variable"):
        fit(empty)


def test_improper_posteriors_are_refused():
    with pm.Model() as unused:
        pm.Flat("loose")
        pm.Normal("tight")
    with pytest.raises(LaplaceError, match=r"along loose\."):
        fit(unused)
    with pm.Model() as rising:
        pm.Poisson("y", pt.exp(pm.Flat("level")), observed=[0, 0, 0])
    with pytest.raises(LaplaceError, match="level"):
        fit(rising)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_bad_predictor_in_a_hand_written_model(value, word):
    X, y = logistic_data(50, 3)
    X[7, 2] = value
    with pm.Model() as model:
        design = pm.Data("X", np.zeros((50, 3)))
        pm.Bernoulli("y", logit_p=design @ pm.Normal("beta", shape=3), observed=y)
    design.set_value(X)
    with pytest.raises(LaplaceError, match=f"X has .*{word} at row 7, column 2"):
        fit(model)


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_imputed_outcomes():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=np.array([1.0, np.nan, 2.0, np.nan]))
    result = fit(model)
    assert_close_to_posterior(flat(result, "y")[:, 1], 1.0, np.sqrt(4 / 3))
    assert (flat(result, "y")[:, 2] == 2).all()


def test_initvals():
    with pm.Model() as model:
        pm.NormalMixture("x", w=[0.5, 0.5], mu=[-5, 5], sigma=1, shape=2)
        pm.HalfNormal("s")
    result = fit(model, "normal", initvals={"x": [4, -4], "s_log__": 1.0})
    np.testing.assert_allclose(mode(result), [5, -5, 0], atol=1e-6)
    with pytest.raises(ValueError, match="'typo'"):
        fit(model, initvals={"typo": 1})
    with pytest.raises(ValueError, match=r"'x'.*\(3,\).*\(2,\)"):
        fit(model, initvals={"x": [1, 2, 3]})
