"""Long, sparse, wide and distributed data give the answer of the plain computation."""

import os
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from oracles import assert_close_to_posterior, fit, flat, logistic_data, mode, sd
from scipy import sparse

import pymc_laplace as pml

pytestmark = pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")


def assert_same_fit(found, expected):
    assert list(found.fit.rows) == list(expected.fit.rows)
    np.testing.assert_allclose((mode(found) - mode(expected)) / sd(expected), 0, atol=1e-4)
    np.testing.assert_allclose(sd(found), sd(expected), rtol=1e-4)


@pytest.mark.parametrize(
    ("builder", "peer"), [(pml.logistic_model, sm.Logit), (pml.probit_model, sm.Probit)]
)
def test_long_data_match_statsmodels(builder, peer):
    X, y = logistic_data(150_000, 6)
    X = X @ np.triu(np.ones((6, 6))) * np.geomspace(1e-3, 1e3, 6) + 5
    X[:, 0] = np.arange(len(y)) % 5000 == 0  # too rare for a subsample to learn
    expected = peer(y, sm.add_constant(X)).fit(disp=False, tol=1e-12)
    result = fit(builder(X, y, prior_precision=0), "normal")
    np.testing.assert_allclose((mode(result) - expected.params) / expected.bse, 0, atol=1e-4)
    np.testing.assert_allclose(sd(result), expected.bse, rtol=1e-4)


def test_memory_does_not_grow_with_rows_times_draws():
    model = pml.logistic_model(*logistic_data(200_000, 30))
    fit(pml.logistic_model(*logistic_data(100, 3)))
    tracemalloc.start()
    fit(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * 30 * 8 / 2


@pytest.mark.parametrize("builder", [pml.logistic_model, pml.softmax_model])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_data_give_the_dense_fit(builder, layout):
    rng = np.random.default_rng(0)
    X = sparse.random_array((5000, 150), density=0.03, rng=rng, format=layout)
    y = rng.integers(3 if builder is pml.softmax_model else 2, size=5000)
    assert_same_fit(fit(builder(X, y), "normal"), fit(builder(X.toarray(), y), "normal"))


def test_wide_data_match_a_narrow_model_of_their_row_space():
    X, y = logistic_data(30, 900)
    left, lengths, right = np.linalg.svd(X, full_matrices=False)
    options = {"prior_precision": 100, "intercept": False}
    wide = flat(fit(pml.logistic_model(X, y, **options)), "beta")
    narrow = flat(fit(pml.logistic_model(left * lengths, y, **options), draws=10_000), "beta")
    assert_close_to_posterior(wide @ right.T, narrow.mean(axis=0), narrow.std(axis=0))
    unseen = wide - wide @ right.T @ right
    np.testing.assert_allclose((unseen**2).sum(axis=1).mean(), 870 / 100, rtol=0.01)


def test_too_many_parameters_are_refused_with_the_memory_needed():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("big", shape=50_000).sum(), observed=1.0)
    with pytest.raises(pml.LaplaceError, match=r"50,000 parameters \(most in big\).* GB"):
        fit(model)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["local", "cluster"])
def scheduler(request):
    if request.param == "local":
        yield
        return
    with dask.config.set(scheduler=request.getfixturevalue("client")):
        yield


@pytest.mark.parametrize("builder", [pml.logistic_model, pml.probit_model, pml.softmax_model])
def test_uneven_and_empty_partitions_sorted_by_class(builder, scheduler):
    X, y = logistic_data(40_000, 3)
    y = y + (builder is pml.softmax_model) * (np.arange(len(y)) % 3 == 0)
    X, y = X[np.argsort(y)], np.sort(y)
    chunks = (1, 0, 25_000, 999, 0, 14_000)
    lazy = builder(da.from_array(X, (chunks, 3)), da.from_array(y, (chunks,)))
    result = fit(lazy, "normal")
    assert_same_fit(result, fit(builder(X, y), "normal"))
    assert result.nbytes < X.nbytes / 2


def test_parquet_with_a_level_in_one_partition(scheduler, tmp_path):
    X, y = logistic_data(3000, 1)
    colour = np.where(np.arange(3000) > 2900, "teal", np.where(np.arange(3000) % 2, "red", "blue"))
    frame = pd.DataFrame({"x": X[:, 0], "colour": colour, "y": np.where(y, "yes", "no")})
    dd.from_pandas(frame, npartitions=4).to_parquet(tmp_path)
    lazy, plain = (
        pml.logistic_model("y ~ x + colour", f) for f in (dd.read_parquet(tmp_path), frame)
    )
    found, expected = fit(lazy), fit(plain, draws=10_000)
    assert_same_fit(found, expected)
    draws = flat(expected, "beta")
    assert_close_to_posterior(flat(found, "beta"), draws.mean(axis=0), draws.std(axis=0))
    predicted = pml.predict_proba(found, dd.read_parquet(tmp_path), model=lazy)
    assert predicted.chunks
    average = pml.predict_proba(found, frame, model=plain, return_draws=True).mean(
        ("chain", "draw")
    )
    np.testing.assert_allclose(predicted, average, atol=0.001)  # the documented accuracy


def test_a_worker_killed_mid_fit(client, tmp_path):
    X, y = logistic_data(40_000, 3)
    fuse = tmp_path / "fuse"

    def load(block):
        try:
            fuse.unlink()
        except FileNotFoundError:
            return block
        os._exit(1)

    with client.as_current(), dask.config.set(scheduler="distributed"):
        rows = da.from_array(X, (5000, 3)).map_blocks(load, meta=X[:0])
        model = pml.logistic_model(rows, da.from_array(y, 5000))
        before = set(client.run(os.getpid).values())
        fuse.touch()
        result = fit(model, "normal")
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != before
    assert_same_fit(result, fit(pml.logistic_model(X, y), "normal"))
