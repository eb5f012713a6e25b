import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_iris, make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pymc_laplace as pml


@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
@parametrize_with_checks([pml.LaplaceClassifier(approximation="normal", draws=25)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_large_samples_give_scikit_learns_fit_and_a_small_pickle():
    X, y = make_classification(20_000, 5, n_redundant=0, random_state=0)
    frame = pd.DataFrame(X).add_prefix("x")
    fitted = pml.LaplaceClassifier(random_state=0).fit(frame, y, sample_weight=1 + y)
    reference = LogisticRegression(tol=1e-8).fit(frame, y, sample_weight=1 + y)
    np.testing.assert_allclose(fitted.coef_, reference.coef_, atol=0.01)
    np.testing.assert_allclose(fitted.intercept_, reference.intercept_, atol=0.01)
    saved = pickle.dumps(fitted)
    assert len(saved) < 60_000
    np.testing.assert_allclose(
        pickle.loads(saved).predict_proba(frame), reference.predict_proba(frame), atol=0.005
    )


def test_grid_search_over_a_multiclass_pipeline():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), pml.LaplaceClassifier(random_state=0))
    grid = {"laplaceclassifier__prior_precision": [1000, 0.5]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(X, y)
    assert search.best_params_ == {"laplaceclassifier__prior_precision": 0.5}
    assert search.best_estimator_.score(X, y) > 0.9


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_probit_on_text_columns_and_categorical_labels(convert):
    frame = convert(pd.DataFrame({"colour": ["red", "blue"] * 50}))
    y = pd.Series(pd.Categorical(["a", "z"] * 40 + ["z", "a"] * 10, categories=["z", "a"]))
    fitted = pml.LaplaceClassifier("probit", random_state=0).fit(frame, y)
    assert fitted.predict(frame[:2]).tolist() == ["a", "z"]
    np.testing.assert_allclose(fitted.predict_proba(frame[:1]), [[0.8, 0.2]], atol=0.02)
    with pytest.raises(ValueError, match="Only binary"):
        fitted.fit(frame, np.arange(100) % 3)


def test_missing_and_reordered_labels_are_named():
    frame, y = pd.DataFrame({"x": np.arange(6.0)}), pd.Series(list("aababb"))
    with pytest.raises(ValueError, match="y is missing in row 2"):
        pml.LaplaceClassifier().fit(frame, y.mask(y.index == 2))
    with pytest.warns(UserWarning, match="same index in a different order"):
        assert pml.LaplaceClassifier(random_state=0).fit(frame, y[::-1]).coef_ < 0


def test_optional_packages_are_imported_only_when_needed():
    script = """
import sys
import pymc_laplace as pml
pml.logistic_model([0.0, 1.0], [0, 1])
assert not {"sklearn", "formulaic", "dask.dataframe", "polars"} & set(sys.modules)
sys.modules["sklearn"] = None
pml.LaplaceClassifier
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "pymc-laplace[sklearn]"' in result.stderr.splitlines()[-1]
