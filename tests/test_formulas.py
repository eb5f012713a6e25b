"""Formulas: formulaic's matrices, terms that new rows can repeat, and the prior's symmetries."""

import formulaic
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from test_regression import logp

import pymc_laplace as pml

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "y": RNG.integers(2, size=150),
        "x": RNG.normal(5, 2, size=150),
        "w": RNG.gamma(2, size=150),
        "g": RNG.choice(list("abcd"), 150, p=[0.1, 0.2, 0.3, 0.4]),
        "h": RNG.choice(list("uvw"), 150),
        "k": RNG.integers(3, size=150),
    }
)


@pytest.mark.parametrize(
    "terms",
    [
        "x * g * h",
        "g:h + x:g",
        "0 + g:h + w",
        "g / x + 2:w",
        "C(g, Sum) * C(k, Helmert) + C(h, contr.poly)",
        "C(g, Treatment('c')):bs(x, df=4) + C(h, levels=['w', 'u', 'v'])",
        "poly(x, 3):h + cr(w, df=4) + {x * w} + Q('w')",
        "bs(x, df=5, include_intercept=True) + np.where(w > 1, x, 0) + C(k > 0)",
        "hashed(g, levels=3) + scale(log(w))",
    ],
)
def test_the_matrix_is_formulaics(terms):
    model, expected = (
        pml.logistic_model(f"y ~ {terms}", FRAME),
        formulaic.model_matrix(terms, FRAME),
    )
    assert model.coords["feature"] == tuple(expected.columns)
    expected = expected.drop(columns="Intercept", errors="ignore")
    np.testing.assert_allclose(model["X"].get_value(), expected, atol=1e-12)


@pytest.mark.parametrize(
    "term",
    [
        "I(x > x.median())",
        "x.clip(upper=x.quantile(0.9))",
        "x.clip(upper=x.mean() + 99 * x.std())",
        "I(x / max(x))",
        "x.rank()",
        "np.cumsum(x)",
        "I(x - x[0])",
        "I(x.groupby(g).transform('mean'))",
        "k.isin(y)",
        "offset(x - x.mean())",
        "s(x.rank())",
    ],
)
def test_a_term_that_depends_on_other_rows_is_refused(term):
    with pytest.raises(ValueError, match="depends on other rows"):
        pml.logistic_model(f"y ~ {term}", FRAME)


@pytest.mark.parametrize("term", ["g.str.upper()", "x.apply(lambda v: v**2)", "k.astype(float)"])
def test_other_code_that_works_row_by_row_is_accepted(term):
    assert len(pml.logistic_model(f"y ~ {term}", FRAME).coords["feature"]) > 1


@pytest.mark.parametrize(
    "names", [("µg", "x²"), ("cost $", "cost €"), ("class", "s"), ("a|b", "C")]
)
def test_any_column_name_can_be_used_inside_a_function(names):
    frame = FRAME.rename(columns=dict(zip("xw", names, strict=True)))
    model = pml.logistic_model("y ~ scale(`{}`) + scale(`{}`)".format(*names), frame)
    np.testing.assert_allclose(model["X"].get_value(), stats.zscore(FRAME[["x", "w"]], ddof=1))


def test_cbind_and_offset_are_trials_and_offset():
    frame = FRAME.assign(n=FRAME["k"] + 2, o=np.log(FRAME["w"]) + FRAME["x"])
    written = pml.logistic_model("cbind(k, n - k) ~ g + offset(log(w)) + offset(x)", frame)
    given = pml.logistic_model("k ~ g", frame, trials="n", offset="o")
    assert logp(written, beta=np.arange(4.0) - 6) == pytest.approx(
        logp(given, beta=np.arange(4.0) - 6)
    )


def test_a_dot_leaves_out_columns_with_other_roles():
    model = pml.logistic_model("y ~ . + offset(w) + (1 | g/h)", FRAME)
    assert model.coords["feature"] == ("Intercept", "x", "k")


def prior_of_scores(build, formula, frame):
    """Return the prior covariance of the rows' scores, from the log density's differences."""
    model = build(formula, frame)
    size = len(model.coords["feature"])
    beta = np.vstack(
        [np.eye(size)[:, None] + np.eye(size), np.eye(size)[None], np.zeros((1, size, size))]
    )
    density = pm.logp(model["beta"], beta).eval(mode="FAST_COMPILE")
    singles = density[-2] - density[-1]
    precision = singles[:, None] + singles - (density[:-2] - density[-1])
    assert density[-1, 0] == pytest.approx(np.linalg.slogdet(precision / (2 * np.pi))[1] / 2)
    X = model["X"].get_value()
    X = np.hstack([np.ones((len(X), size - X.shape[1])), X])
    return X @ np.linalg.solve(precision, X.T)


@pytest.mark.parametrize(
    "terms",
    [
        "g + x",
        "g * x",
        "g * h + w",
        "0 + h + g * x",
        "g / x",
        "x + g:x",
        "g:h",
        "g:h / x",
        "0 + x + x:g",
    ],
)
def test_the_default_prior_ignores_the_order_of_levels(terms):
    orders = {"g": pd.CategoricalDtype(list("cadb")), "h": pd.CategoricalDtype(list("wuv"))}
    found = [
        prior_of_scores(pml.logistic_model, f"y ~ {terms}", frame)
        for frame in (FRAME, FRAME.astype(orders))
    ]
    np.testing.assert_allclose(*found, atol=1e-6)


@pytest.mark.parametrize("coding", ["Sum", "Helmert", "contr.poly", "Treatment('c')"])
def test_the_default_prior_ignores_the_contrasts(coding):
    found = [
        prior_of_scores(pml.probit_model, f"y ~ {g} * x", FRAME) for g in ("g", f"C(g, {coding})")
    ]
    np.testing.assert_allclose(*found, atol=1e-6)


def test_any_two_levels_differ_as_an_indicators_do():
    covariance = prior_of_scores(pml.logistic_model, "y ~ g", FRAME)
    variance = np.add.outer(covariance.diagonal(), covariance.diagonal()) - 2 * covariance
    differ = np.not_equal.outer(*[FRAME["g"].to_numpy()] * 2)
    np.testing.assert_allclose(variance[differ], 5**2)


def test_counts_with_an_open_last_class_are_levels():
    frame = FRAME.assign(children=np.array(["0", "1", "2+"])[FRAME["k"]])
    assert pml.logistic_model("y ~ children", frame).coords["feature"][-1] == "children[T.2+]"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ s(x):g", "on their own"),
        ("y ~ x:(1 | g)", "on their own"),
        ("y ~ (s(x) | g)", "inside a group term"),
        ("y ~ s(x, w)", r"s\(x, k=20\)"),
        ("y ~ s(k)", "4 or more different values"),
        ("y ~ s(g)", "must be numeric"),
        ("y ~ (1 | log(w))", "groups must be columns"),
        ("y ~ (1 | h:case)", "differ only in case"),
        ("y ~ (1 | site)", "no column 'site'"),
        ("y ~ (1 | g) + (x | g) + (w | g)", "varies by 'g' in two terms"),
        ("cbind(y) ~ x", "successes, failures"),
        ("cbind(y, -k) ~ x", "negative"),
        ("y ~ spline(x)", "not a known function"),
    ],
)
def test_mistakes_are_named(formula, message):
    with pytest.raises(ValueError, match=message):
        pml.logistic_model(formula, FRAME.assign(case=["a", "A"] * 75))
