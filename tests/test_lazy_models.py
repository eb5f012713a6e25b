"""Models built from Dask collections are those built in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pymc_laplace as pml

RNG = np.random.default_rng(0)
# Sorted by class, with a level that only the last rows have.
FRAME = pd.DataFrame(
    {
        "x": RNG.normal(2000, 3, size=60),
        "colour": [*RNG.choice(["red", "blue"], 57), *["amber"] * 3],
        "k": np.arange(60) // 25,
        "site": np.arange(60) // 7,
        "w": RNG.integers(0, 3, size=60),
        "y": np.repeat(["a", "b", "c"], 20),
    }
)
READS = []
EDGES = [0, 0, 7, 30, 30, 31, 60]
X, Y = FRAME[["x", "k"]].to_numpy(), np.repeat([0, 1], 30)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def read_partition(i, frame):
    READS.append(i)
    return frame[EDGES[i] : EDGES[i + 1]]


def lazy_frame(frame=FRAME):
    READS.clear()
    return dd.from_map(read_partition, range(len(EDGES) - 1), frame=frame, meta=frame[:0])


def assert_same_model(lazy, eager):
    for dim in ("feature", "outcome", "class", "site"):
        assert lazy.coords.get(dim) == eager.coords.get(dim)
    rng = np.random.default_rng(0)
    point = {k: rng.normal(0, 1e-3, v.shape) for k, v in eager.initial_point().items()}
    got, expected = (model.compile_logp(mode="FAST_COMPILE")(point) for model in (lazy, eager))
    assert got == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("formula", [None, "y ~ x * colour + C(k) + log(x)"])
def test_frames_with_uneven_and_empty_partitions(formula):
    def build(frame):
        data = (formula, frame) if formula else (frame, "y")
        return pml.softmax_model(*data, groups="site", weights="w")

    model = build(lazy_frame())
    assert READS.count(1) == 2
    assert_same_model(model, build(FRAME))


def test_numeric_columns_and_separate_labels_are_read_once():
    frame = lazy_frame()
    model = pml.softmax_model(frame[["x", "k"]], frame["y"], weights=frame["w"])
    assert sorted(READS) == list(range(6))
    assert_same_model(model, pml.softmax_model(FRAME[["x", "k"]], FRAME["y"], weights=FRAME["w"]))


def test_parquet_whose_files_have_their_own_categories(tmp_path):
    for i in range(3):
        part = FRAME[20 * i : 20 * i + 20].reset_index(drop=True)
        part.astype({"colour": "category", "y": "category"}).to_parquet(tmp_path / f"{i}.parquet")
    frame = dd.read_parquet(tmp_path)
    eager = pml.softmax_model("y ~ x + colour", FRAME)
    assert_same_model(pml.softmax_model("y ~ x + colour", frame), eager)
    assert_same_model(pml.softmax_model(frame[["x", "colour"]], frame["y"]), eager)
    assert_same_model(pml.softmax_model(frame[["x", "colour"]], FRAME["y"]), eager)


@pytest.mark.parametrize("y", [Y, da.from_array(Y, 25), da.from_array(Y, ((0, 7, 23, 0, 30),))])
def test_arrays_whose_labels_are_split_differently(y):
    lazy = da.from_array(np.c_[X, np.ones(60)], ((0, 7, 23, 0, 30), 2))
    eager = pml.probit_model(X, Y, trials=3, offset=X[:, 1])
    assert_same_model(pml.probit_model(lazy, y, trials=3, offset=lazy[:, 1]), eager)


def test_arrays_of_unknown_length_and_generative_models():
    frame = lazy_frame()
    lazy = pml.generative_model(frame[["x", "w"]].values, frame["k"].values, covariance="full")
    eager = pml.generative_model(FRAME[["x", "w"]].to_numpy(), FRAME["k"], covariance="full")
    assert_same_model(lazy, eager)


def test_prediction_and_decision_are_lazy():
    model = pml.logistic_model("I(k > 0) ~ colour", lazy_frame(), groups="site")
    variables = {
        "beta": (("chain", "draw", "feature"), RNG.normal(size=(1, 9, 3))),
        "site_effect": (("chain", "draw", "site"), RNG.normal(size=(1, 9, 9))),
        "site_sd": (("chain", "draw"), np.ones((1, 9))),
    }
    posterior = xr.Dataset(variables, {d: list(model.coords[d]) for d in ("feature", "site")})
    new, options = FRAME.assign(site=FRAME["site"] + 2), {"ci_prob": 0.5, "random_seed": 0}
    lazy = pml.predict_proba(posterior, lazy_frame(new), model=model, **options)
    eager = pml.predict_proba(posterior, new, model=model, **options).drop_vars("observation")
    decision = pml.decide(lazy)
    assert dask.is_dask_collection(lazy.data) and dask.is_dask_collection(decision["action"].data)
    xr.testing.assert_allclose(lazy.compute(), eager)
    xr.testing.assert_allclose(decision.compute(), pml.decide(eager))


def test_bad_input_is_named():
    holed = lazy_frame(FRAME.assign(x=FRAME["x"].mask(FRAME.index == 40)))
    with pytest.raises(ValueError, match=r"In partition 5: Column 'x' is missing.* row 40"):
        pml.softmax_model(holed, "y")
    with pytest.raises(ValueError, match=r"scale\(x\) is learnt from all the rows"):
        pml.softmax_model("y ~ scale(x)", lazy_frame())
    with pytest.raises(ValueError, match=r"C\(w > 1\) is learnt from all the rows"):
        pml.softmax_model("y ~ C(w > 1)", lazy_frame())
    with pytest.raises(ValueError, match="60 rows but y has 59"):
        pml.logistic_model(da.from_array(X, 9), Y[1:])
    with pytest.raises(ValueError, match="may not be in the order of X"):
        pml.softmax_model(dd.from_pandas(FRAME[::-1][["x"]], 2), FRAME[::-1]["y"])
    with pytest.raises(ValueError, match="latent=False"):
        pml.probit_model(da.from_array(X, 9), Y, latent=True)
