"""The textbook approximations against closed forms, published tables and other tools."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from oracles import fit, flat, logistic_data, mode, sd, table
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import pymc_laplace as pml

pytestmark = pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")


def test_gamma_poisson_on_both_spaces():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2.0, 1.5), observed=[3, 0, 4, 2])
    shape, rate = 11, 5.5
    logged, plain = fit(model, "normal"), fit(model, "normal", space="original")
    assert list(logged.fit.rows) == ["rate_log__"]
    np.testing.assert_allclose([*mode(logged), *sd(logged) ** 2], [np.log(shape / rate), 1 / shape])
    np.testing.assert_allclose([*mode(plain), *sd(plain) ** 2], [10 / rate, 10 / rate**2])


def test_six_successes_in_nine():
    with pm.Model() as model:
        pm.Binomial("y", 9, pm.Uniform("p"), observed=6)
    logit, plain = fit(model, "normal"), fit(model, "normal", space="original")
    np.testing.assert_allclose(
        [*mode(logit), *sd(logit)], [special.logit(7 / 11), 0.627], atol=5e-4
    )
    np.testing.assert_allclose([*mode(plain), *sd(plain)], [0.667, 0.157], atol=5e-4)


@pytest.mark.parametrize("approximation", ["normal", "auto"])
def test_linear_gaussian_model_is_exact(approximation):
    X, _ = logistic_data(30, 4)
    y = np.random.default_rng(1).normal(X.sum(axis=1), 0.7)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 2, shape=4), 0.7, observed=y)
    result = fit(model, approximation)
    covariance = np.linalg.inv(X.T @ X / 0.49 + np.eye(4) / 4)
    evidence = stats.multivariate_normal(cov=4 * X @ X.T + 0.49 * np.eye(30)).logpdf(y)
    np.testing.assert_allclose(mode(result), covariance @ X.T @ y / 0.49, rtol=1e-6)
    np.testing.assert_allclose(result.fit.covariance_matrix, covariance, rtol=1e-6)
    np.testing.assert_allclose(result.fit.log_evidence, evidence, rtol=1e-6)
    assert result.fit.attrs["method"] == "normal"


def test_bioassay():
    with pm.Model() as model:
        eta = pm.Flat("a") + pm.Flat("b") * np.array([-0.86, -0.30, -0.05, 0.73])
        pm.Binomial("deaths", n=5, logit_p=eta, observed=[0, 1, 3, 5])
    result = fit(model, "normal")
    np.testing.assert_allclose(mode(result), [0.8466, 7.7488], atol=1e-4)
    np.testing.assert_allclose(sd(result), [1.0191, 4.8728], atol=1e-4)
    assert np.isnan(result.fit.log_evidence)
    assert result.fit.attrs["log_evidence_method"] == "undefined"


@pytest.mark.parametrize(
    ("builder", "estimates", "errors"),
    [
        (
            pml.logistic_model,
            [-13.02135, 2.82611, 0.09516, 2.37869],
            [4.93132, 1.26294, 0.14155, 1.06456],
        ),
        (
            pml.probit_model,
            [-7.45232, 1.62581, 0.05173, 1.42633],
            [2.54247, 0.69388, 0.08389, 0.59504],
        ),
    ],
)
def test_spector_and_mazzeo(builder, estimates, errors):
    frame = table("AER", "ProgramEffectiveness")
    X = frame[["average", "testscore", "participation"]]
    result = fit(builder(X, frame.grade, prior_precision=0), "normal")
    np.testing.assert_allclose(mode(result), estimates, atol=1e-5)
    np.testing.assert_allclose(sd(result), errors, atol=1e-5)


def test_pima_intercept():
    frame = pd.concat([table("MASS", "Pima.tr"), table("MASS", "Pima.te")], ignore_index=True)
    result = fit(pml.logistic_model(frame.drop(columns="type"), frame.type, prior_precision=0.1))
    np.testing.assert_allclose([mode(result)[0], sd(result)[0]], [-8.725, 0.905], atol=1e-3)
    assert flat(result, "beta")[:, 0].mean() == pytest.approx(-8.88, abs=0.05)


def test_softmax_with_two_classes_is_logistic():
    X, y = logistic_data(80, 3)
    two, one = (fit(b(X, y), "normal") for b in (pml.softmax_model, pml.logistic_model))
    np.testing.assert_allclose(mode(two), mode(one), rtol=1e-8)
    np.testing.assert_allclose(two.fit.covariance_matrix, one.fit.covariance_matrix, atol=1e-10)


@pytest.mark.parametrize("precision", [0.01, 1.0, 50.0])
def test_the_mode_is_the_ridge_solution(precision):
    X, y = logistic_data(120, 5, seed=2)
    result = fit(pml.logistic_model(X, y, intercept=False, prior_precision=precision), "normal")
    # scikit-learn has changed how the penalty is given.
    penalty = (
        {"alpha": precision} if hasattr(LogisticRegression(), "alpha") else {"C": 1 / precision}
    )
    ridge = LogisticRegression(**penalty, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    np.testing.assert_allclose(mode(result), ridge.fit(X, y).coef_[0], atol=1e-7)


def test_student_t_has_the_inverse_curvature_as_its_scale():
    with pm.Model() as model:
        pm.MvNormal("x", [1.0, -2.0], cov=[[4.0, 1.0], [1.0, 1.0]])
    draws = flat(fit(model, "student_t", nu=4), "x") - [1, -2]
    radii = np.einsum("ni,ij,nj->n", draws, np.linalg.inv([[4, 1], [1, 1]]), draws) / 2
    assert stats.kstest(radii, stats.f(2, 4).cdf).pvalue > 0.01


def test_latent_probit_is_integrated_out_exactly():
    X, y = logistic_data(60, 2)
    latent, plain = (fit(pml.probit_model(X, y, latent=flag), "normal") for flag in (True, False))
    np.testing.assert_allclose(mode(latent), mode(plain), rtol=1e-9)
    np.testing.assert_allclose(latent.fit.log_evidence, plain.fit.log_evidence, rtol=1e-9)
    z, beta = flat(latent, "z"), flat(latent, "beta")
    assert ((z > 0) == y).all()
    eta, sign = beta[:, :1] + beta[:, 1:] @ X.T, 2 * y - 1
    ranks = special.ndtr(-sign * (z - eta)) / special.ndtr(sign * eta)
    assert stats.kstest(ranks.ravel()[::7], "uniform").pvalue > 0.01
