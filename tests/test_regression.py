"""The builders' densities and priors, against SciPy, and their use with PyMC's own tools."""

import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pymc.pytensorf import rewrite_pregrad
from scipy import sparse, special, stats

import pymc_laplace as pml

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)) * [1, 3] + [0, 2]
Y, Y3 = RNG.integers(2, size=40), RNG.integers(3, size=40)
WEIGHTS, TRIALS = RNG.integers(0, 4, size=40), RNG.integers(2, 6, size=40)
BETA, BETA3 = np.array([0.3, -0.5, 0.2]), RNG.normal(size=(3, 2)) / 2
BINARY = [(pml.logistic_model, special.expit), (pml.probit_model, special.ndtr)]


def logp(model, names=None, **point):
    """Return the log density of some variables element by element, or of the whole model."""
    terms = model.logp([model[name] for name in names], sum=False)[0] if names else model.logp()
    options = {"mode": "FAST_COMPILE", "on_unused_input": "ignore"}
    return model.compile_fn(terms, inputs=model.value_vars, **options)(point)


@pytest.mark.parametrize(("build", "cdf"), BINARY)
def test_binary_likelihoods(build, cdf):
    eta = BETA[0] + X @ BETA[1:]
    np.testing.assert_allclose(
        logp(build(X, Y), ["y"], beta=BETA), stats.bernoulli.logpmf(Y, cdf(eta))
    )
    model = build(X, Y3, trials=TRIALS, weights=WEIGHTS, offset=X[:, 0] ** 2 / 4)
    expected = WEIGHTS * stats.binom.logpmf(Y3, TRIALS, cdf(eta + X[:, 0] ** 2 / 4))
    np.testing.assert_allclose(logp(model, ["y"], beta=BETA), expected)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_softmax_likelihood_with_a_named_baseline(weights):
    model = pml.softmax_model(X, np.array(list("abc"))[Y3], baseline="b", weights=weights)
    assert model.coords["class"] == ("a", "c")
    scores = np.insert(BETA3[0] + X @ BETA3[1:], 1, 0, axis=1)
    expected = special.log_softmax(scores, axis=1)[np.arange(40), Y3]
    expected *= 1 if weights is None else weights
    np.testing.assert_allclose(logp(model, ["y"], beta=BETA3), expected)


def test_softmax_of_two_classes_is_logistic():
    softmax = logp(pml.softmax_model(X, Y), beta=BETA[:, None])
    assert softmax == pytest.approx(logp(pml.logistic_model(X, Y), beta=BETA))


@pytest.mark.parametrize("options", [{}, {"weights": 1.0}, {"trials": 1}])
@pytest.mark.parametrize("build", [pml.logistic_model, pml.probit_model])
def test_derivatives_hold_for_a_mislabelled_row_at_40(build, options):
    model = build([40.0, 40.0], [0, 1], intercept=False, prior_precision=0, **options)
    (beta,) = model.value_vars
    density = rewrite_pregrad(model.logp())
    gradient = pytensor.grad(density, beta)[0]
    outputs = [density, gradient, pytensor.grad(gradient, beta)[0]]
    got = pytensor.function([beta], outputs, mode="FAST_COMPILE")([1.0])
    ratio = np.exp(stats.norm.logpdf(40) - special.log_ndtr(-40))
    probit = [special.log_ndtr(-40), -40 * ratio, -1600 * ratio * (ratio - 40)]
    expected = probit if build is pml.probit_model else [-40, -40, 0]
    np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-12)


def test_explicit_priors():
    def prior(**options):
        return logp(pml.logistic_model(X, Y, **options), ["beta"], beta=BETA)

    np.testing.assert_allclose(prior(prior_precision=4), stats.norm.logpdf(BETA, 0, 0.5))
    np.testing.assert_array_equal(prior(prior_precision=0), 0)
    shared = pm.StudentT.dist(3, sigma=2)
    for _ in range(2):
        np.testing.assert_allclose(prior(prior=shared), stats.t.logpdf(BETA, 3, 0, 2))
    np.testing.assert_allclose(
        prior(prior=pm.Normal.dist(0, [9, 1, 2])), stats.norm.logpdf(BETA, 0, [9, 1, 2])
    )
    joint = prior(prior=pm.MvNormal.dist(np.zeros(3), np.eye(3) + 1))
    assert joint == pytest.approx(stats.multivariate_normal.logpdf(BETA, cov=np.eye(3) + 1))


def default_covariance(contrasts):
    standardise = np.diag([1, *X.std(axis=0)])
    standardise[0, 1:] = X.mean(axis=0)
    features = 2.5**2 * np.linalg.inv(standardise.T @ standardise)
    return np.kron(features, (np.eye(contrasts) + 1) / 2)


@pytest.mark.parametrize(
    ("build", "y", "beta"), [(pml.logistic_model, Y, BETA), (pml.softmax_model, Y3, BETA3)]
)
def test_default_prior_is_a_normal_on_standardised_columns(build, y, beta):
    model, covariance = build(X, y), default_covariance(beta.size // 3)
    expected = stats.multivariate_normal.logpdf(beta.ravel(), cov=covariance)
    assert logp(model, ["beta"], beta=beta) == pytest.approx(expected)
    many = pm.distributions.shape_utils.change_dist_size(model["beta"], 20_000, expand=True)
    draws = pm.draw(many, random_seed=0, mode="FAST_COMPILE").reshape(20_000, -1)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), draws.T)
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(beta.size), atol=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_default_posterior_ignores_units_origin_and_baseline(seed):
    rng = np.random.default_rng(seed)
    columns = np.column_stack([X, rng.random(40) < 0.2])
    units, origin = 10.0 ** rng.integers(-6, 7, size=3), rng.normal(0, 1000, size=3)
    beta = rng.normal(size=(4, 2))
    moved = np.vstack([beta[0] - origin @ beta[1:], beta[1:] / units[:, None]])
    moved = np.column_stack([-moved[:, 1], moved[:, 0] - moved[:, 1]])
    plain = logp(pml.softmax_model(columns, Y3), beta=beta)
    other = logp(pml.softmax_model((columns + origin) * units, Y3, baseline=2), beta=moved)
    assert other - 2 * np.log(units).sum() == pytest.approx(plain, rel=1e-9)


def survey():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=90), "w": rng.normal(size=90)})
    frame["g"], frame["d"] = rng.choice(list("abc"), 90), rng.integers(2, size=90)
    score = frame["x"] * (frame["d"] + frame["x"]) + rng.logistic(size=90)
    return frame.assign(two=score > 1, three=np.digitize(score, [0, 1.5]))


def probabilities_at_mode(model):
    idata = pml.laplace_fit(model, approximation="normal", draws=5, random_seed=0, quiet=True)
    beta = idata["posterior"]["beta"][:1, :1]
    mode = beta.copy(data=idata["fit"]["mean_vector"].to_numpy().reshape(beta.shape))
    return pml.predict_proba(mode.to_dataset(), model=model)


@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
@pytest.mark.parametrize(
    ("build", "formula"),
    [
        (pml.logistic_model, "two ~ x * w * d"),
        (pml.logistic_model, "two ~ g / x + w"),
        (pml.logistic_model, "two ~ 0 + g + g:x + w"),
        (pml.probit_model, "two ~ x + I(x**2) + w + I(x * w)"),
        (pml.softmax_model, "three ~ C(g) * (x + I(x**2))"),
        (pml.softmax_model, "three ~ 0 + g + x"),
    ],
)
def test_default_prior_ignores_the_origin_inside_products(build, formula):
    frame = survey()
    moved = frame.assign(x=2000 + 10 * frame["x"], w=3e-6 - 1e-6 * frame["w"], d=frame["d"] + 1)
    expected = probabilities_at_mode(build(formula, frame))
    found = probabilities_at_mode(build(formula, moved, baseline=1))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_default_prior_of_a_product_is_that_of_its_standardised_factors():
    frame = survey().assign(x=lambda frame: frame["x"] + 5)
    x, d = frame["x"], frame["d"]
    u, v = (x - x.mean()) / x.std(ddof=0), (d - d.mean()) / 0.5
    features, standard = (np.column_stack([x**0, a, b, a * b]) for a, b in [(x, d), (u, v)])
    root = 2.5 * np.linalg.lstsq(features, standard)[0]
    model, beta = pml.logistic_model("two ~ x * d", frame), np.array([1.0, -2, 3, 0.5])
    expected = stats.multivariate_normal.logpdf(beta, cov=root @ root.T)
    assert logp(model, ["beta"], beta=beta) == pytest.approx(expected)
    many = pm.distributions.shape_utils.change_dist_size(model["beta"], 20_000, expand=True)
    whitened = np.linalg.solve(root, pm.draw(many, random_seed=0, mode="FAST_COMPILE").T)
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(4), atol=0.04)


def test_a_rare_indicator_has_the_prior_of_a_common_one():
    def prior(ones):
        model = pml.logistic_model(np.arange(40) < ones, Y)
        return logp(model, ["beta"], beta=np.array([-ones / 40, 1.0]))

    assert prior(1) == pytest.approx(prior(20))


def test_weights_and_trials_count_as_repeated_rows():
    repeated = pml.probit_model(np.repeat(X, WEIGHTS, axis=0), np.repeat(Y, WEIGHTS))
    for model in [
        pml.probit_model(X, Y, weights=WEIGHTS),
        pml.probit_model(X, Y * WEIGHTS, trials=WEIGHTS),
    ]:
        assert logp(model, beta=BETA) == pytest.approx(logp(repeated, beta=BETA))


def test_own_column_of_ones_serves_as_the_intercept():
    model = pml.logistic_model(np.column_stack([X, np.ones(40)]), Y, intercept=False)
    expected = logp(pml.logistic_model(X, Y), beta=BETA)
    assert logp(model, beta=np.roll(BETA, -1)) == pytest.approx(expected)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    ("build", "y", "beta"), [(pml.probit_model, Y, BETA), (pml.softmax_model, Y3, BETA3)]
)
def test_sparse_matches_dense(build, y, beta, weights):
    dense = np.column_stack([np.maximum(X[:, 0], 0), np.ones(40), X[:, 1] > 4])
    expected = logp(build(dense, y, weights=weights), beta=beta)
    model = build(sparse.coo_array(dense), y, weights=weights)
    assert logp(model, beta=beta) == pytest.approx(expected)


def test_large_input_is_not_copied_and_is_measured_in_blocks():
    rng = np.random.default_rng(0)
    large, y = rng.normal(1e6, 2, size=(100_000, 100)), rng.integers(2, size=100_000)
    thin = sparse.random_array((100_000, 2000), density=0.002, format="csr", rng=rng)
    pml.logistic_model(thin[:100], y[:100])
    tracemalloc.start()
    model = pml.logistic_model(large, y)
    pml.logistic_model(thin, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 2
    assert np.shares_memory(model["X"].get_value(borrow=True), large)
    expected = stats.norm.logpdf(0, 0, 2.5 / np.r_[1, large.std(axis=0)]).sum()
    assert logp(model, ["beta"], beta=np.zeros(101)) == pytest.approx(expected, rel=1e-10)


def test_small_input_is_copied():
    columns = X.copy()
    model = pml.logistic_model(columns, Y)
    columns[:] = 0
    np.testing.assert_array_equal(model["X"].get_value(), X)


def test_group_effects():
    frame = pd.DataFrame({"x": X[:, 0], "class": list("ab") * 20, "site/id": Y3})
    model = pml.logistic_model(frame, Y, groups=["class", "site/id"])
    assert model.coords["feature"] == ("Intercept", "x")
    assert model.coords["group_class"] == ("a", "b")
    first, second = np.array([1.0, -1]), np.array([0.1, 0.2, 0.3])
    point = {"beta": BETA[:2], "group_class_effect": first, "site_id_effect": second}
    point |= {"group_class_sd_log__": 0.0, "site_id_sd_log__": 0.0}
    eta = BETA[0] + BETA[1] * X[:, 0] + np.tile(first, 20) + second[Y3]
    expected = stats.bernoulli.logpmf(Y, special.expit(eta))
    np.testing.assert_allclose(logp(model, ["y"], **point), expected)


def test_latent_density_is_the_joint_of_albert_and_chib():
    model = pml.probit_model(X, Y, latent=True, prior_precision=0)
    beta, log_size = BETA * 30, np.linspace(-1, 1, 40)
    z, eta = (2 * Y - 1) * np.exp(log_size), beta[0] + X @ beta[1:]
    expected = stats.norm.logpdf(z, eta).sum() + log_size.sum()
    assert logp(model, beta=beta, z_interval__=log_size) == pytest.approx(expected)


def test_latent_draws_are_truncated_normal_far_into_the_tail():
    y = np.tile([0, 1], 2000)
    model = pml.probit_model(np.full(4000, 40.0), y, latent=True, intercept=False)
    z = pytensor.graph.graph_replace(model["z"], {model["beta"]: pytensor.tensor.ones(1)})
    draws = pm.draw(z, random_seed=0, mode="FAST_COMPILE")
    assert stats.kstest(draws[y == 0], stats.truncnorm(-np.inf, -40, 40).cdf).pvalue > 0.01
    assert stats.kstest(draws[y == 1], stats.norm(40).cdf).pvalue > 0.01


def test_nuts_on_the_latent_form_matches_quadrature_and_predicts_new_rows(tmp_path):
    x = X[:, 0]
    y = x + np.random.default_rng(1).normal(size=40) > 0
    model = pml.probit_model(x, y, latent=True, intercept=False, prior_precision=1)
    idata = pm.sample(model=model, chains=2, random_seed=0, progressbar=False)
    grid = np.linspace(-2, 5, 2001)
    density = special.log_ndtr(np.outer(grid, x * (2 * y - 1))).sum(axis=1) - grid**2 / 2
    mass = special.softmax(density)
    mean, sd = mass @ grid, np.sqrt(mass @ grid**2 - (mass @ grid) ** 2)
    assert idata.posterior["beta"].mean() == pytest.approx(mean, abs=0.15 * sd)
    assert idata.posterior["beta"].std() == pytest.approx(sd, rel=0.1)
    assert ((idata.posterior["z"] > 0) == y).all()

    new = np.array([[-1.0], [0.5], [2.0]])
    idata.to_netcdf(tmp_path / "fit.nc")
    predicted = pml.predict_proba(xr.load_datatree(tmp_path / "fit.nc"), new, model=model)
    np.testing.assert_allclose(predicted[:, 1], special.ndtr(new * grid) @ mass, atol=0.015)
    with model:
        pm.set_data({"X": new})
        simulated = pm.sample_posterior_predictive(
            idata, predictions=True, freeze_vars=["z"], random_seed=0, progressbar=False
        )
    frequency = simulated.predictions["y"].mean(("chain", "draw"))
    np.testing.assert_allclose(frequency, predicted[:, 1], atol=0.035)


def test_nuts_on_sparse_softmax_with_groups_saves_and_predicts(tmp_path):
    matrix, groups = sparse.csr_array(np.maximum(X, 0)), np.arange(40) % 4
    model = pml.softmax_model(matrix, Y3, groups=groups)
    idata = pm.sample(100, tune=100, chains=1, model=model, random_seed=0, progressbar=False)
    idata.to_netcdf(tmp_path / "fit.nc")
    draws = pml.predict_proba(idata, model=model, return_draws=True)
    options = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    pointwise = pm.compute_log_likelihood(idata, model=model, **options).log_likelihood["y"]
    np.testing.assert_allclose(np.log(draws.values[..., np.arange(40), Y3]), pointwise)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_precision": -1}, "prior_precision must be"),
        ({"prior_precision": [1, 2, 3]}, "prior_precision must be"),
        ({"prior_precision": 1, "prior": pm.Normal.dist()}, "not both"),
        ({"prior": pm.Normal.dist(0, [1, 2])}, r"shape \(2,\).*intercept"),
        ({"prior": pm.Normal}, r"\.dist\(\)"),
        ({"baseline": "no"}, "baseline='no' is not a class"),
        ({"weights": np.r_[1, -1, np.ones(38)]}, "weights is negative in row 1"),
        ({"weights": 0}, "nothing to fit"),
        ({"trials": 0}, "y is not a whole number from 0 to trials"),
        ({"trials": 1.5}, "trials is not whole"),
        ({"offset": np.r_[np.zeros(39), np.inf]}, "offset is missing or infinite in row 39"),
        ({"groups": "site"}, "X is not a data frame"),
        ({"latent": True, "trials": 3}, "latent=True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pml.probit_model(X, Y, **options)
