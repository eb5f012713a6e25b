"""Group terms, smooths, and priors other than the default."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from oracles import assert_close_to_posterior, fit, flat, logistic_data, table
from scipy import integrate, interpolate, special, stats

import pymc_laplace as pml
from pymc_laplace.models.blueprint import get_blueprint

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": RNG.normal(3, 2, size=80),
        "w": RNG.normal(size=80),
        "a": RNG.choice(list("pqr"), 80),
        "b": RNG.integers(4, size=80),
        "y": RNG.integers(2, size=80),
        "three": RNG.integers(3, size=80),
    }
)
PLAIN = {"mode": "FAST_COMPILE"}
plt.switch_backend("agg")


def prior_draws(model, draws=5):
    return pm.sample_prior_predictive(draws, model, random_seed=0, compile_kwargs=PLAIN)


def as_posterior(prior):
    return xr.DataTree.from_dict({"posterior": prior["prior"].to_dataset()})


@pytest.mark.parametrize(
    ("build", "formula"),
    [
        (pml.logistic_model, "y ~ x + (1 + x + w | a) + (1 | b)"),
        (pml.probit_model, "y ~ s(x) + (w || a) + (0 + a | b)"),
        (pml.softmax_model, "three ~ s(x, k=5) + (1 + w | a/b)"),
        (pml.ordinal_model, "three ~ s(log(x + 9)) + (1 | a) + (0 + w | a) + offset(w)"),
        (pml.ordinal_model, "three ~ (1 | a:b)"),
        (pml.logistic_model, "y ~ 0 + (x | a)"),
    ],
)
def test_predictions_are_the_models_own_likelihood(build, formula):
    model = build(formula, FRAME)
    result = as_posterior(prior_draws(model))
    options = {"progressbar": False, "compile_kwargs": PLAIN}
    pointwise = pm.compute_log_likelihood(result, model=model, **options).log_likelihood["y"]
    draws = pml.predict_proba(result, FRAME, model=model, return_draws=True).values
    observed = model["y_data"].get_value()
    np.testing.assert_allclose(draws[..., np.arange(80), observed], np.exp(pointwise), atol=1e-12)


def test_varying_slopes_by_hand_and_for_the_population():
    model = pml.logistic_model("y ~ x + (1 + w | a) + (1 | a:b)", FRAME)
    result = as_posterior(prior_draws(model))
    draw = result["posterior"].to_dataset().isel(chain=0, draw=0)
    fixed = draw["beta"][0].item() + draw["beta"][1].item() * FRAME["x"]
    own = draw["a_effect"].sel(a=FRAME["a"].tolist()).values
    cell = draw["a_b_effect"].sel(a_b=(FRAME["a"] + ":" + FRAME["b"].astype(str)).tolist()).values
    options = {"model": model, "return_draws": True}
    found = pml.predict_proba(result, FRAME.astype({"b": float}), **options)[0, 0, :, 1]
    np.testing.assert_allclose(
        found, special.expit(fixed + own[:, 0] + own[:, 1] * FRAME["w"] + cell)
    )
    found = pml.predict_proba(result, FRAME[["x"]], group_effects=False, **options)[0, 0, :, 1]
    np.testing.assert_allclose(found, special.expit(fixed))


def test_effects_have_the_reported_sds_and_correlations_in_new_groups_too():
    model = pml.logistic_model("y ~ (1 + x + w | g)", FRAME.assign(g=range(80)))
    draws = prior_draws(model, 300)["prior"].to_dataset()
    sd, pairs = draws["g_sd"].values[0], np.triu_indices(3, 1)
    correlation = np.tile(np.eye(3), (300, 1, 1))
    correlation[:, *pairs] = correlation[:, *pairs[::-1]] = draws["g_corr"].values[0]
    root = sd[..., None] * np.linalg.cholesky(correlation)
    white = np.linalg.solve(root, draws["g_effect"].values[0].mT).transpose(1, 0, 2).reshape(3, -1)
    np.testing.assert_allclose(np.cov(white), np.eye(3), atol=0.04)
    # Under LKJ(2) in three dimensions, each correlation is Beta(2.5, 2.5) on (-1, 1).
    assert stats.kstest(correlation[:, 1, 2], stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 0.01

    calm = draws.assign(beta=0 * draws["beta"], g_sd=draws["g_sd"] / 10)
    new = pd.DataFrame({"g": range(100, 140), "x": 1.0, "w": -2.0})
    p = pml.predict_proba(calm, new, model=model, return_draws=True, random_seed=0)[0, :, :, 1]
    spread = np.linalg.norm(np.array([1, 1, -2]) @ root, axis=1) / 10
    assert (special.logit(p.values) / spread[:, None]).std() == pytest.approx(1, abs=0.03)


def test_correlated_slopes_ignore_the_origin_and_units():
    def predictions(frame):
        model = pml.logistic_model("y ~ x + (1 + x | a)", frame)
        return pml.predict_proba(prior_draws(model)["prior"], model=model, return_draws=True)

    moved = FRAME.assign(x=2000 + 10 * FRAME["x"])
    np.testing.assert_allclose(predictions(moved), predictions(FRAME), atol=1e-9)


def test_group_terms_on_dask_give_the_same_data():
    formula = "cbind(y, 2 - y) ~ x + (1 + w | a) + (1 | a:b) + offset(w / 2)"
    lazy, eager = (
        get_blueprint(pml.logistic_model(formula, f)) for f in (dd.from_pandas(FRAME, 3), FRAME)
    )
    for name, values in eager.snapshot.arrays.items():
        np.testing.assert_allclose(lazy.snapshot.arrays[name].compute(), values)


def test_an_ordinal_model_on_dask_has_the_same_mode():
    models = (pml.ordinal_model("three ~ x + a", f) for f in (dd.from_pandas(FRAME, 3), FRAME))
    np.testing.assert_allclose(
        *(fit(model, "normal").fit.mean_vector for model in models), atol=1e-4
    )


def test_a_smooths_prior_penalises_the_squared_second_derivative():
    (smooth,) = get_blueprint(pml.logistic_model("y ~ s(x)", FRAME)).encoding.smooths
    grid = np.linspace(FRAME["x"].min(), FRAME["x"].max(), 20_001)
    bends = interpolate.CubicSpline(smooth.knots, smooth.values, bc_type="natural")(grid, 2)
    penalty = integrate.trapezoid(bends[:, None] * bends[..., None], grid, axis=0)
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(8), atol=1e-4)


def test_a_smooth_finds_a_curve_or_a_line_and_goes_on_straight():
    x = np.linspace(0, 6, 2000)
    noise = np.random.default_rng(1).logistic(size=2000)
    grid, sds = pd.DataFrame({"x": np.linspace(0.5, 5.5, 11)}), []
    for truth in (lambda x: 2 * np.sin(x), lambda x: x / 2 - 1):
        result = fit(pml.logistic_model("y ~ s(x)", pd.DataFrame({"x": x, "y": noise < truth(x)})))
        found = pml.predict_proba(result, grid)[:, 1]
        np.testing.assert_allclose(found, special.expit(truth(grid["x"])), atol=0.06)
        sds.append(np.median(flat(result, "s_x_sd")))
    assert sds[0] > 5 * sds[1]
    past = pml.predict_proba(result, {"x": [6 - 1e-4, 6, 7, 8]}, return_draws=True)[0, :9, :, 1]
    slopes = np.diff(special.logit(past.values)) / [1e-4, 1, 1]
    np.testing.assert_allclose(slopes, slopes[:, [1, 1, 1]], atol=1e-4)


def test_priors_by_term_leave_the_others_their_default():
    given = {"x": pm.Normal.dist(1, 0.1), "a": pm.HalfNormal.dist(), "b_sd": pm.Uniform.dist(3, 4)}
    model = pml.logistic_model("y ~ x + w + a + (1 | b)", FRAME, prior=given)
    draws = prior_draws(model, 600)["prior"]
    beta = draws["beta"].values[0]
    at_means = beta[:, 0] + beta[:, 1:] @ model["X"].get_value().mean(axis=0)
    for values, expected in [
        (beta[:, 1], stats.norm(1, 0.1)),
        (beta[:, 2], stats.norm(0, 2.5 / FRAME["w"].std(ddof=0))),
        (beta[:, 4], stats.halfnorm()),
        (at_means, stats.norm(0, 2.5)),
        (draws["b_sd"].values[0], stats.uniform(3, 1)),
    ]:
        assert stats.kstest(values, expected.cdf).pvalue > 0.005


def test_the_horseshoe_is_piironen_and_vehtaris():
    X, y = logistic_data(100, 20)
    draws = prior_draws(pml.logistic_model(X * 7, y, prior="horseshoe"))["prior"]
    tau = 2 / 18 * 2 / np.sqrt(100) * draws["horseshoe_global"]
    local, slab = draws["horseshoe_local"], 2.5**2 * draws["horseshoe_slab"]
    scale = (tau * np.sqrt(slab * local**2 / (slab + tau**2 * local**2))).values
    expected = draws["beta_standard"].values[..., 1:] * scale / (7 * X.std(axis=0))
    np.testing.assert_allclose(draws["beta"].values[..., 1:], expected)


@pytest.mark.parametrize(
    ("build", "formula", "late"),
    [
        # This second batch has one level of `urban`, and another mean age.
        (pml.logistic_model, "use ~ scale(age) + urban + livch", "odd & urban == 'N' & age > -5"),
        (pml.ordinal_model, "children ~ scale(age) + urban", "odd"),
    ],
)
def test_two_batches_give_the_posterior_of_both(build, formula, late):
    frame = table("mlmRev", "Contraception").sample(frac=1, random_state=0)
    frame = frame.assign(children=frame["livch"].str[0].astype(int), odd=np.arange(1934) % 2 == 0)
    is_late = frame.eval(late)
    first = fit(build(formula, frame[~is_late]), draws=2500)
    results = fit(build(formula, frame[is_late], prior=first)), fit(build(formula, frame))
    found, expected = (
        pml.predict_proba(r, frame[:40], return_draws=True).values.reshape(4000, -1)
        for r in results
    )
    assert_close_to_posterior(found, expected.mean(axis=0), expected.std(axis=0))


def test_an_earlier_result_gives_its_own_groups_back_and_draws_new_ones():
    frame = table("lme4", "cbpp")
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    earlier = fit(pml.logistic_model(formula, frame[frame["herd"] > 1]))
    # Rows that carry next to no weight leave the prior as the posterior.
    later = fit(pml.logistic_model(formula, frame, weights=1e-9, prior=earlier))
    assert later["posterior"]["herd"].values.tolist() == [*range(2, 16), 1]
    for name in ("beta", "herd_sd", "herd_effect"):
        expected = flat(earlier, name).reshape(4000, -1)
        found = flat(later, name).reshape(4000, -1)[:, : expected.shape[1]]
        assert_close_to_posterior(found, expected.mean(axis=0), expected.std(axis=0))
    assert (flat(later, "herd_effect")[:, -1] / flat(later, "herd_sd")).std() == pytest.approx(
        1, 0.1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "lasso"}, "'horseshoe'"),
        ({"prior": {"age": pm.Normal.dist()}}, "'age', which is not a term.*'x'"),
        ({"prior": {"x": 1.0}}, r"\.dist\(\)"),
        ({"prior": {"b_sd": pm.Normal.dist()}}, "must be positive"),
        ({"groups": "b"}, "both in the formula and as an argument"),
    ],
)
def test_bad_priors_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pml.logistic_model("y ~ x + (1 | b)", FRAME, **options)


def test_an_earlier_result_of_another_model_is_refused():
    earlier = fit(pml.logistic_model("y ~ x", FRAME))
    for build, formula in [(pml.probit_model, "y ~ x"), (pml.logistic_model, "y ~ x + w")]:
        with pytest.raises(ValueError, match="same model"):
            build(formula, FRAME, prior=earlier)


def test_plots_take_prior_draws_and_several_values():
    model = pml.logistic_model("y ~ x + a + (1 + w | b)", FRAME)
    prior = prior_draws(model, 50)
    ax = pml.plot_probability(prior, "x", model=model, at={"a": ["p", "r"]})
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["a = p", "a = r"]
    assert "prior, group effects at zero" in ax.get_title()
    for curve, level in zip(ax.lines, "pr", strict=True):
        rows = {"x": curve.get_xdata(), "a": level}
        expected = pml.predict_proba(prior["prior"], rows, model=model, group_effects=False)
        np.testing.assert_allclose(curve.get_ydata(), expected[:, 1])
    assert len(pml.plot_probability(prior, "w", model=model, at={"b": [0, 1, 2]}).lines) == 3
    plt.close("all")
