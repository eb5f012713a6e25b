"""Tables as people bring them: each gives the same model, or a message that names the cause."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse

import pymc_laplace as pml

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.integers(50, size=30), RNG.normal(size=30).round(2)])
Y = np.tile([1, 0, 0], 10)
COLOUR = np.array(["red", "blue", "green", "red", "red"] * 6)
FRAME = pd.DataFrame({"age": X[:, 0].astype(int), "dose": X[:, 1], "colour": COLOUR})
ENCODED = np.column_stack([X, COLOUR == "green", COLOUR == "red"])
FEATURES = ("Intercept", "age", "dose", "colour[T.green]", "colour[T.red]")


def assert_data(model, matrix):
    np.testing.assert_allclose(model["X"].get_value(), matrix)
    np.testing.assert_array_equal(model["y_data"].get_value(), Y)


def some_fit(model):
    """Return arbitrary draws, with the model's data, laid out by PyMC."""
    features = list(model.coords["feature"])
    beta = np.random.default_rng(0).normal(0, 0.05, size=(1, 5, len(features)))
    idata = pm.to_inference_data(prior={"beta": beta[0]}, model=model)
    idata["posterior"] = xr.Dataset(
        {"beta": (("chain", "draw", "feature"), beta)}, {"feature": features}
    )
    return idata


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (2 * Y - 1, [-1, 1]),
        (Y + 1.0, [1, 2]),
        (Y == 1, [False, True]),
        (np.where(Y, "yes", "no").tolist(), ["no", "yes"]),
        (pd.Categorical.from_codes(2 * Y, ["well", "unused", "ill"]), ["well", "ill"]),
        (pl.Series(np.where(Y, "a", "b"), dtype=pl.Enum(["b", "c", "a"])), ["b", "a"]),
        (Y[:, None], [0, 1]),
        (pd.DataFrame({"y": Y}), [0, 1]),
        (pd.Series(Y, dtype="boolean"), [False, True]),
        (pd.Series(Y, dtype="int64[pyarrow]"), [0, 1]),
        (pd.Series(np.where(Y, "y", "n"), dtype="string[pyarrow]"), ["n", "y"]),
    ],
)
def test_labels_come_back_as_given(y, classes):
    model = pml.logistic_model(X, y)
    assert_data(model, X)
    probabilities = pml.predict_proba(some_fit(model), model=model)
    assert probabilities["class"].values.tolist() == classes
    assert set(pml.decide(probabilities)["action"].values.tolist()) <= set(classes)


@pytest.mark.parametrize(
    ("table", "matrix"),
    [
        (FRAME, ENCODED),
        (FRAME.set_axis(pd.date_range("2020", periods=30)[::-1]), ENCODED),
        (FRAME.set_axis([7] * 30), ENCODED),
        (FRAME.set_index([COLOUR, Y]), ENCODED),
        (FRAME.convert_dtypes(), ENCODED),
        (FRAME.convert_dtypes(dtype_backend="pyarrow"), ENCODED),
        (FRAME.astype(object), ENCODED),
        (FRAME.astype({"colour": pd.CategoricalDtype(["blue", "no", "green", "red"])}), ENCODED),
        (FRAME.set_axis([2, 0, 1], axis=1), ENCODED),
        (FRAME.set_axis(["age / years", "1", "__import__('nothing')"], axis=1), ENCODED),
        (pl.from_pandas(FRAME), ENCODED),
        (pl.from_pandas(FRAME).with_columns(pl.col("colour").cast(pl.Categorical)), ENCODED),
        (FRAME.to_numpy().tolist(), ENCODED),
        (FRAME.to_dict("records"), ENCODED),
        (X.tolist(), X),
        (np.asfortranarray(X), X),
        (X[:, 0].astype(np.float32), X[:, :1]),
        (FRAME["dose"], X[:, 1:]),
        (FRAME.assign(const=1), ENCODED),
        (np.column_stack([np.ones(30), X]), X),
    ],
)
def test_containers_give_the_same_model_and_results_that_save(table, matrix, tmp_path):
    model = pml.logistic_model(table, Y)
    assert_data(model, matrix)
    some_fit(model).to_netcdf(tmp_path / "fit.nc")
    idata = xr.load_datatree(tmp_path / "fit.nc")
    plain = pml.logistic_model(matrix, Y)
    expected = pml.predict_proba(some_fit(plain), model=plain)
    np.testing.assert_allclose(pml.predict_proba(idata, table, model=model), expected)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
@pytest.mark.parametrize("formula", ["y ~ age + dose + colour", "y ~ .", "I(y == 'b') ~ . + 1"])
def test_formula_matches_the_frame(formula, convert):
    frame = FRAME.assign(y=np.where(Y, "b", "a"), site=np.arange(30) % 3, w=1.0)
    model = pml.logistic_model(formula, convert(frame), groups="site", weights="w")
    assert_data(model, ENCODED)
    assert model.coords["feature"] == FEATURES


def test_formula_repeats_what_it_learnt_on_new_rows():
    frame = FRAME.assign(y=Y, **{"n / k": np.arange(30) % 3})
    model = pml.logistic_model("y ~ scale(age) * colour + bs(dose, df=4) + C(`n / k`)", frame)
    idata = some_fit(model)
    expected = pml.predict_proba(idata, frame, model=model)
    np.testing.assert_allclose(pml.predict_proba(idata, frame[4:5], model=model), expected[4:5])
    with pytest.raises(ValueError, match="'n / k' has the unseen level 7"):
        pml.predict_proba(idata, frame.assign(**{"n / k": 7}), model=model)


def test_an_unseen_level_of_an_expression_is_an_error():
    model = pml.logistic_model("y ~ C(age // 25)", FRAME.assign(y=Y))
    with pytest.raises(ValueError, match=r"C\(age // 25\) has a level"):
        pml.predict_proba(some_fit(model), FRAME.assign(age=90), model=model)


def test_without_an_intercept_a_categorical_keeps_every_level():
    plain = pml.logistic_model(FRAME, Y, intercept=False)
    assert plain.coords["feature"][2:] == ("colour[blue]", "colour[green]", "colour[red]")
    for formula, intercept in [("y ~ 0 + .", True), ("y ~ .", False)]:
        model = pml.logistic_model(formula, FRAME.assign(y=Y), intercept=intercept)
        assert model.coords["feature"] == plain.coords["feature"]
        assert_data(model, plain["X"].get_value())


def with_value(column, row, value):
    values = FRAME[column].astype(object if isinstance(value, str) else FRAME[column].dtype)
    return FRAME.assign(**{column: values.mask(FRAME.index == row, value)})


@pytest.mark.parametrize(
    ("table", "y", "message"),
    [
        (X, np.ones(30), "only one class, 1"),
        (X, np.arange(30) % 3, "3 classes.*softmax_model"),
        (X, RNG.random(30), "probabilities"),
        (X, Y[:-1], "30 rows but y has 29"),
        (X, np.eye(2)[Y], r"y has shape \(30, 2\)"),
        (X[:0], Y[:0], "no rows"),
        (X, ["Yes", "yes", "no"] * 10, "y has values that differ only in case.*'Yes', 'yes'"),
        (X, ["yes ", "yes", "no"] * 10, "differ only in"),
        (X, ["s\u00ed", "si\u0301", "no"] * 10, "differ only in"),
        (X, ["yes.", "yes\u200b", "no"] * 10, "differ only in"),
        (X, ["1", 0, 0] * 10, "y mixes text"),
        (X, np.where(np.isin(np.arange(30), [3, 8]), np.nan, Y), "y is missing in 2 rows: 3, 8"),
        (X, ["a", None, *["a", "b"] * 14], "y is missing in row 1"),
        (X, ["a", "", *["a", "b"] * 14], "y is blank in row 1"),
        (FRAME, pd.Series(Y)[::-1], "same index in a different order"),
        (with_value("dose", 4, np.nan), Y, "'dose' is missing or infinite in row 4"),
        (
            with_value("dose", 4, np.inf)[["age", "dose"]],
            Y,
            "'dose' is missing or infinite in row 4",
        ),
        (with_value("dose", 4, np.nan).convert_dtypes(), Y, "'dose' is missing.*row 4"),
        (pl.from_pandas(with_value("dose", 4, np.nan)), Y, "'dose' is missing.*row 4"),
        (np.where(X[7, 1] == X, -np.inf, X), Y, "'x1' is missing or infinite in row 7"),
        (np.ma.masked_equal(X, X[7, 1]), Y, "'x1' is missing or infinite in row 7"),
        (sparse.csr_array(np.where(X[7, 1] == X, np.nan, X)), Y, "'x1' is missing.*row 7"),
        (with_value("colour", 2, None), Y, "'colour' is missing in row 2"),
        (with_value("colour", 2, "Red"), Y, "'colour' has values that differ only in case"),
        (with_value("dose", 2, "n/a"), Y, "'dose' holds numbers read as text.*'n/a'"),
        (FRAME.assign(size=["1,5", "2,5"] * 15), Y, "'size' holds numbers read as text"),
        (FRAME.assign(size=[" 3 ", "4"] * 15), Y, "'size' holds numbers read as text"),
        (FRAME.assign(size=["1.5-", "2.5-", "3"] * 10), Y, "'size' holds numbers read as text"),
        (FRAME, "colour", r"y \(column 'colour'\) has 3 classes"),
        (FRAME.assign(ill=Y), pd.Series(Y, name="ill"), "'ill' is both y and a predictor"),
        (FRAME.assign(id=[f"P{i}" for i in range(30)]), Y, "'id'.*looks like an ID"),
        (FRAME.assign(day=pd.date_range("2020", periods=30)), Y, "'day' holds dates"),
        (FRAME.assign(day=["01/02/2024", "3 Feb 2024"] * 15), Y, "'day' holds dates"),
        (FRAME.set_axis(list("aab"), axis=1), Y, "more than one column named 'a'"),
        (FRAME.assign(Intercept=X[:, 0]), Y, "named 'Intercept'"),
        ("y ~ age + dosage", FRAME.assign(y=Y), "no column 'dosage'"),
        ("y ~ log(age - 20)", FRAME.assign(y=Y), r"'log\(age - 20\)' is missing or infinite"),
        ("y ~ dose", with_value("dose", 4, np.nan).assign(y=Y), "'dose' is missing.*row 4"),
        ("I(dose > 0) ~ age", with_value("dose", 4, np.nan), "y is missing in row 4"),
        ("y ~ I(age - age.mean())", FRAME.assign(y=Y), "depends on other rows"),
        ("y ~ age + 1 | colour", FRAME.assign(y=Y), "in parentheses"),
        ("age + dose", FRAME, "response ~ terms"),
        ("y ~ age +", FRAME.assign(y=Y), "cannot be read"),
    ],
)
def test_bad_tables_are_named(table, y, message):
    with pytest.raises(ValueError, match=message):
        pml.logistic_model(table, y)


@pytest.mark.parametrize("name", ["Unnamed: 0", "rownames", "ID", "patient_id", "PassengerId"])
def test_a_numeric_id_among_the_predictors_is_named(name):
    frame = FRAME.assign(**{name: np.arange(30), "y": Y, "acid": X[:, 1] ** 2})
    for arguments in [(frame, "y"), ("y ~ .", frame)]:
        with pytest.warns(UserWarning, match=f"'{name}' looks like an ID") as caught:
            pml.logistic_model(*arguments)
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error", category=UserWarning):
        pml.logistic_model("y ~ age + acid", frame)
        pml.logistic_model(frame, "y", groups=name)


def test_declared_categories_are_taken_at_their_word():
    grades = pd.DataFrame({"grade": pd.Categorical(["1", "2", "a", "A", "2"] * 6)})
    assert len(pml.logistic_model(grades, Y).coords["feature"]) == 4


@pytest.mark.parametrize("formula", [False, True])
def test_new_rows_are_matched_by_name(formula):
    model = pml.logistic_model(*(("y ~ .", FRAME.assign(y=Y)) if formula else (FRAME, Y)))
    idata = some_fit(model)

    def predict(rows):
        return pml.predict_proba(idata, rows, model=model)

    expected, red = predict(FRAME), COLOUR == "red"
    xr.testing.assert_allclose(predict(FRAME[["colour", "dose", "age"]].assign(id="x")), expected)
    xr.testing.assert_allclose(predict(FRAME[red].astype({"colour": "category"})), expected[red])
    for row in [FRAME[2:3], FRAME.iloc[2], FRAME.iloc[2].to_dict(), pl.from_pandas(FRAME[2:3])]:
        np.testing.assert_allclose(predict(row), expected[2:3])
    assert predict(FRAME[:0]).shape == (0, 2)
    with pytest.raises(ValueError, match="no column 'dose'"):
        predict(FRAME.drop(columns="dose"))
    with pytest.raises(ValueError, match="'colour' has the unseen level 'pink' in row 3"):
        predict(with_value("colour", 3, "pink"))
    with pytest.raises(ValueError, match="'dose' is missing or infinite in row 3"):
        predict(with_value("dose", 3, np.nan))
    with pytest.raises(ValueError, match="'dose' must be numeric"):
        predict(with_value("dose", 3, "1,5"))
