"""A result predicts by itself, runs no code, and notices a model or rows that are not its own."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from oracles import fit, table
from scipy import special

import pymc_laplace as pml

BIRTHS = table("MASS", "birthwt")
FORMATS = Path(__file__).parent / "formats"
SPLINE = "low ~ bs(lwt, df=4) + smoke"
pytestmark = pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")


def quick(model):
    return fit(model, "normal", draws=25)


def reopened(result, folder):
    result.to_netcdf(folder / "fit.nc")
    return xr.load_datatree(folder / "fit.nc")


def without_blueprint(result):
    return xr.DataTree.from_dict({k: v.to_dataset() for k, v in result.items() if k != "fit"})


@pytest.mark.parametrize(
    ("build", "formula"),
    [
        (pml.logistic_model, "low ~ scale(age) * C(race, Sum) + cr(lwt, df=3) + offset(ui / 2)"),
        (pml.probit_model, "cbind(ptl, 3 - ptl) ~ poly(age, 2) + log(lwt.clip(90, 200))"),
        (pml.softmax_model, "race ~ band + day + I((age > 25) & (ht == 0))"),
        (pml.ordinal_model, "ftv ~ center(age) + C(race, contr.treatment(base=2))"),
        (pml.generative_model, "race ~ age + log(lwt)"),
    ],
)
def test_a_saved_result_predicts_as_its_model_does(build, formula, tmp_path):
    days = pd.Categorical(pd.to_datetime(BIRTHS["smoke"], unit="D"))
    frame = BIRTHS.assign(band=pd.cut(BIRTHS["lwt"], [0, 120, 300]), day=days)
    model = build(formula, frame)
    result = quick(model)
    saved, expected = reopened(result, tmp_path), pml.predict_proba(result, model=model)
    xr.testing.assert_allclose(pml.predict_proba(saved, frame[7:9]), expected[7:9])
    changes = {"age": (20, 30)}
    pd.testing.assert_frame_equal(
        pml.marginal_effects(saved, frame, columns=changes),
        pml.marginal_effects(saved, frame, model=model, columns=changes),
    )
    with pytest.raises(ValueError, match="training rows"):
        pml.predict_proba(saved)


def test_a_result_in_the_second_format_predicts_by_itself():
    saved = xr.load_datatree(FORMATS / "version_2.nc")
    assert saved["fit"].attrs["format_version"] == 2
    rows = pd.read_csv(FORMATS / "version_2.csv")
    np.testing.assert_allclose(pml.predict_proba(saved, rows)[:, 1], rows["expected"], rtol=1e-9)


def test_a_model_and_an_estimator_work_in_another_process_after_pickling(tmp_path):
    model = pml.ordinal_model("ftv ~ scale(age) + smoke", BIRTHS, weights="race")
    estimator = pml.LaplaceClassifier(draws=25).fit(BIRTHS[["age", "lwt"]], BIRTHS["low"])
    (tmp_path / "in").write_bytes(pickle.dumps((model, estimator, BIRTHS)))
    code = """
import pickle, pymc_laplace as pml
model, estimator, rows = pickle.load(open("in", "rb"))
result = pml.laplace_fit(model, approximation="normal", quiet=True)
found = result.fit.mean_vector.values, estimator.predict_proba(rows[["age", "lwt"]])
pickle.dump(found, open("out", "wb"))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    mode, probabilities = pickle.loads((tmp_path / "out").read_bytes())
    np.testing.assert_allclose(mode, quick(model).fit.mean_vector, atol=1e-5)
    np.testing.assert_allclose(probabilities, estimator.predict_proba(BIRTHS[["age", "lwt"]]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: pml.probit_model("low ~ age", BIRTHS, latent=True),
        lambda: pml.generative_model("race ~ age + lwt", BIRTHS, covariance="full"),
        lambda: pml.softmax_model("race ~ s(age) + (1 + smoke | ftv)", BIRTHS, prior="horseshoe"),
    ],
)
def test_every_kind_of_model_pickles(build):
    model = build()
    assert pickle.loads(pickle.dumps(model)).str_repr() == model.str_repr()


def test_a_term_beyond_the_listed_functions_needs_the_model():
    model = pml.logistic_model("low ~ age.map(np.log)", BIRTHS)
    result = quick(model)
    with pytest.raises(ValueError, match=r"age.map\(np.log\) goes beyond.*model="):
        pml.predict_proba(result, BIRTHS)
    expected = pml.predict_proba(quick(pml.logistic_model("low ~ log(age)", BIRTHS)), BIRTHS)
    np.testing.assert_allclose(pml.predict_proba(result, BIRTHS, model=model), expected)


@pytest.mark.parametrize(
    "text", ["age.to_csv('made')", "np.save('made', age)", "open('made', 'w')"]
)
def test_code_in_a_file_is_not_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = quick(pml.logistic_model("low ~ log(age)", BIRTHS))
    attrs = result["fit"].attrs
    attrs["blueprint"] = attrs["blueprint"].replace(
        '"text":"log(age)"', f'"text":{json.dumps(text)}'
    )
    with pytest.raises(ValueError, match="goes beyond"):
        pml.predict_proba(result, BIRTHS)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def spline():
    return quick(pml.logistic_model(SPLINE, BIRTHS))


@pytest.mark.parametrize(
    ("other", "difference", "shows_in_data"),
    [
        (lambda: pml.logistic_model(SPLINE, BIRTHS, baseline=1), "baseline", True),
        (lambda: pml.probit_model(SPLINE, BIRTHS), "link", False),
        (lambda: pml.logistic_model(SPLINE, BIRTHS[BIRTHS["lwt"] > 110]), "knots", True),
        (lambda: pml.logistic_model(SPLINE, BIRTHS, offset="ui"), "offset", True),
    ],
)
def test_another_model_is_refused(spline, other, difference, shows_in_data):
    with pytest.raises(ValueError, match=f"not of this model.*{difference}"):
        pml.predict_proba(spline, model=other())
    if shows_in_data:
        with pytest.raises(ValueError, match="not of this model"):
            pml.predict_proba(without_blueprint(spline), model=other())


def test_leaving_rows_out_needs_the_rows_that_were_fitted():
    result = quick(pml.logistic_model("low ~ age", BIRTHS))
    with pytest.raises(ValueError, match="differ in their rows"):
        pml.loo(result, pml.logistic_model("low ~ age", BIRTHS.assign(age=BIRTHS["lwt"])))
    with pytest.raises(ValueError, match="needs a data frame"):
        pml.predict_proba(result, np.ones((3, 1)))


def test_the_same_model_built_again_is_accepted(spline):
    model, expected = pml.logistic_model(SPLINE, BIRTHS), pml.predict_proba(spline, BIRTHS)
    pm.set_data({"X": np.zeros((3, 5))}, model=model)
    for result in (spline, without_blueprint(spline)):
        xr.testing.assert_allclose(pml.predict_proba(result, model=model), expected)
    with pml.probit_model("low ~ age", BIRTHS):
        xr.testing.assert_allclose(pml.predict_proba(spline, BIRTHS), expected)


@pytest.mark.parametrize("as_frame", [False, True])
def test_changing_small_data_afterwards_changes_nothing(as_frame):
    X, offset = np.array(BIRTHS[["age", "lwt"]], float), np.array(BIRTHS["ui"], float)
    model = pml.logistic_model(
        pd.DataFrame(X, copy=False) if as_frame else X, BIRTHS["low"], offset=offset
    )
    result = quick(model)
    before = pml.predict_proba(result, model=model)
    X *= 2
    offset += 1
    xr.testing.assert_equal(pml.predict_proba(result, model=model), before)
    xr.testing.assert_equal(quick(model).fit.mean_vector, result.fit.mean_vector)


def test_changing_large_data_afterwards_is_an_error():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2**19, 8))
    model = pml.logistic_model(X, rng.logistic(size=len(X)) < X[:, 0])
    result = quick(model)
    X[[5, 9]] = X[[9, 5]]
    for call in (lambda: pml.predict_proba(result, model=model), lambda: quick(model)):
        with pytest.raises(ValueError, match="X has been changed"):
            call()
    found = pml.predict_proba(result, X[:5], model=model)
    np.testing.assert_allclose(found[:, 1], special.expit(X[:5, 0]), atol=0.01)


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: pml.generative_model("low ~ age + lwt", rows, pointwise=False),
        lambda rows: pml.logistic_model("low ~ age", dd.from_pandas(rows, 2)),
        lambda rows: pml.logistic_model("low ~ age", rows, weights="race"),
    ],
)
def test_evidences_of_different_rows_are_not_compared(build):
    whole, shuffled = quick(build(BIRTHS)), quick(build(BIRTHS.sample(frac=1, random_state=0)))
    found = pml.model_probabilities({"a": whole, "b": shuffled})
    np.testing.assert_allclose(found["probability"], 0.5, atol=0.1)
    plain = quick(pml.logistic_model("low ~ age", BIRTHS[:150]))
    for other in (quick(build(BIRTHS[:150])), plain):
        with pytest.raises(ValueError, match="different observations"):
            pml.model_probabilities({"a": whole, "b": other})
