import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse, special

import pymc_laplace as pml

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
Y, Y3 = np.arange(30) % 2, np.array(list("abc"))[np.arange(30) % 3]


def random_fit(model, draws=50, **fixed):
    """Return a posterior of arbitrary draws of the model's variables."""
    rng, variables = np.random.default_rng(1), {}
    for variable in model.free_RVs:
        dims = model.named_vars_to_dims.get(variable.name, ())
        values = rng.normal(size=(2, draws, *(len(model.coords[dim]) for dim in dims)))
        if variable.name in fixed:
            values[:] = fixed[variable.name]
        variables[variable.name] = (("chain", "draw", *dims), values)
    coords = {dim: list(labels) for dim, labels in model.coords.items() if labels}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)})


def predictor(idata, rows):
    return np.einsum("if,cdf...->cdi...", np.c_[np.ones(len(rows)), rows], idata.posterior["beta"])


def assert_summaries(idata, model, expected, *rows, **options):
    with model:
        draws = pml.predict_proba(idata, *rows, return_draws=True, **options)
        mean = pml.predict_proba(idata, *rows, ci_prob=0.8, **options)
    assert draws.dims == ("chain", "draw", "observation", "class")
    assert mean.dims == ("observation", "class")
    np.testing.assert_allclose(draws, expected, atol=1e-14)
    np.testing.assert_allclose(mean, expected.mean(axis=(0, 1)))
    ends = np.quantile(expected, [0.1, 0.9], axis=(0, 1))
    np.testing.assert_allclose([mean["lower"], mean["upper"]], ends, atol=1e-14)


@pytest.mark.parametrize("baseline", [0, 1])
@pytest.mark.parametrize(
    ("build", "cdf"), [(pml.logistic_model, special.expit), (pml.probit_model, special.ndtr)]
)
def test_binary_probabilities_average_over_the_draws(build, cdf, baseline):
    model = build(X, Y, baseline=baseline, offset=X[:, 0])
    idata, new, offset = random_fit(model), X[:7] * 2, np.arange(7) / 5
    eta = (predictor(idata, new) + offset) * (1 - 2 * baseline)
    expected = np.stack([cdf(-eta), cdf(eta)], axis=-1)
    assert_summaries(idata, model, expected, new, offset=offset)
    assert_summaries(idata, model, expected, sparse.csc_array(new), offset=offset)
    np.testing.assert_array_equal(model["X"].get_value(), X)


def test_softmax_probabilities_with_groups_and_a_named_baseline():
    sites = np.arange(30) % 4
    model = pml.softmax_model(X, Y3, baseline="c", groups=sites)
    idata = random_fit(model)
    effects = idata.posterior["group_effect"].sel(outcome=list("abc")).values[:, :, sites]
    scores = np.insert(predictor(idata, X), 2, 0, axis=-1) + effects
    assert_summaries(idata, model, special.softmax(scores, axis=-1))


@pytest.mark.parametrize("build", [pml.logistic_model, pml.softmax_model])
def test_small_probabilities_keep_their_digits(build):
    model = build([0.0, 1.0], [0, 1], intercept=False)
    rows = np.array([-2000, -100, 100, 2000.0])
    predicted = pml.predict_proba(random_fit(model, beta=1), rows, model=model)
    np.testing.assert_allclose(predicted, special.expit(np.c_[-rows, rows]), rtol=1e-12)


def test_an_unseen_group_draws_one_new_effect():
    frame = pd.DataFrame({"x": X[:, 0], "site": Y3})
    model = pml.probit_model(frame, Y, groups="site")
    idata = random_fit(model, 10_000, beta=[1, 0], site_sd=2, site_effect=[0, 1, 2])
    new = pd.DataFrame({"x": 0, "site": ["b", "new", "other", *["a"] * 40, "new"]})
    draws = pml.predict_proba(idata, new, model=model, return_draws=True, random_seed=0)[..., 1]
    expected = special.ndtr([2, 1 / np.sqrt(5), 1 / np.sqrt(5)])
    np.testing.assert_allclose(draws.mean(("chain", "draw"))[:3], expected, atol=0.01)
    np.testing.assert_array_equal(draws[..., 1], draws[..., -1])
    assert abs(np.corrcoef(draws[0, :, 1], draws[0, :, 2])[0, 1]) < 0.04
    again = pml.predict_proba(idata, new[["x"]], model=model, groups=new["site"], random_seed=0)
    np.testing.assert_allclose(again[:, 1], draws.mean(("chain", "draw")))
    with pytest.raises(ValueError, match="'B ', which the model knows as 'b'"):
        pml.predict_proba(idata, new[:2], model=model, groups=["a", "B "])


def test_memory_does_not_grow_with_rows_times_draws():
    model = pml.logistic_model(X, Y)
    idata, rows = random_fit(model, 100), RNG.normal(size=(300_000, 2))
    tracemalloc.start()
    predicted = pml.predict_proba(idata, rows, model=model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000 * 200 * 8 / 5
    expected = special.expit(predictor(idata, rows[::9999])).mean(axis=(0, 1))
    np.testing.assert_allclose(predicted[::9999, 1], expected)


def test_a_lone_row_and_a_frame_for_a_model_of_arrays():
    model = pml.logistic_model(X, Y)
    idata = random_fit(model)
    expected = pml.predict_proba(idata, X[:1], model=model)
    for row in [X[0], X[0].tolist(), pd.DataFrame(X[:1], columns=["u", "v"])]:
        np.testing.assert_allclose(pml.predict_proba(idata, row, model=model), expected)


def test_misuse_is_named():
    model = pml.logistic_model(X, Y, offset=X[:, 0], groups=Y3)
    idata, given = random_fit(model), {"model": model, "offset": 0, "groups": Y3}
    with pytest.raises(TypeError, match="Pass model="):
        pml.predict_proba(idata, X)
    with pytest.raises(TypeError, match="sample_posterior_predictive"):
        pml.predict_proba(idata, X, model=pm.Model())
    with pytest.raises(ValueError, match="pass offset="):
        pml.predict_proba(idata, X, model=model, groups=Y3)
    with pytest.raises(ValueError, match="pass groups="):
        pml.predict_proba(idata, X, model=model, offset=0)
    with pytest.raises(ValueError, match="X has 4 columns, but the model was built with 2"):
        pml.predict_proba(idata, np.tile(X, 2), **given)
    with pytest.raises(ValueError, match="'x1' is missing or infinite in row 3"):
        pml.predict_proba(idata, np.where(X[3, 1] == X, np.nan, X), **given)
    with pytest.raises(ValueError, match="ci_prob"):
        pml.predict_proba(idata, X, ci_prob=90, **given)
    with pytest.raises(ValueError, match="not of this model"):
        pml.predict_proba(idata, model=pml.logistic_model(X[:, 0], Y))
    with pytest.raises(ValueError, match="no variable 'group_effect'"):
        pml.predict_proba(random_fit(pml.logistic_model(X, Y)), X, **given)
