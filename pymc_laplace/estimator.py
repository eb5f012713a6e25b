"""A scikit-learn classifier over the regression builders."""

import warnings
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_is_fitted,
        check_random_state,
        column_or_1d,
        validate_data,
    )
except ImportError as error:
    raise ImportError(
        'LaplaceClassifier needs scikit-learn: pip install "pymc-laplace[sklearn]"'
    ) from error

from pymc_laplace.data.columns import require_present
from pymc_laplace.data.table import is_reordered, make_request
from pymc_laplace.fit import laplace_fit
from pymc_laplace.models.blueprint import get_blueprint
from pymc_laplace.models.regression import logistic_model, probit_model, softmax_model
from pymc_laplace.models.scores import read_scores
from pymc_laplace.posterior.predictor import Predictor


class LaplaceClassifier(ClassifierMixin, BaseEstimator):
    """Bayesian logistic, probit or softmax regression whose probabilities average the posterior.

    Parameters
    ----------
    link : {"logit", "probit"}, default "logit"
        With more than two classes, "logit" is softmax regression; "probit" is for two only.
    fit_intercept : bool, default True
        Whether to add an intercept.
    prior_precision : float, optional
        λ in the prior N(0, I/λ), on the intercept too. The default prior needs no scaling of X.
    approximation : {"auto", "normal", "student_t"}, default "auto"
        As in `laplace_fit`.
    draws : int, default 250
        In each of four chains. They are all that a fitted estimator keeps.
    random_state : int or RandomState, optional
        Seeds the draws.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels. The first is the baseline.
    coef_ : ndarray of shape (1, features) or (classes, features)
        Posterior means for the encoded columns; of several classes, the baseline's are zero.
    intercept_ : ndarray of shape (1,) or (classes,)
        Posterior means.
    posterior_ : xarray.Dataset
        The draws of `beta`, with labels.
    """

    def __init__(
        self,
        link: Literal["logit", "probit"] = "logit",
        *,
        fit_intercept: bool = True,
        prior_precision: float | None = None,
        approximation: Literal["auto", "normal", "student_t"] = "auto",
        draws: int = 250,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.link = link
        self.fit_intercept = fit_intercept
        self.prior_precision = prior_precision
        self.approximation = approximation
        self.draws = draws
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the posterior; a frame may have text and categorical columns."""
        if self.link not in ("logit", "probit"):
            raise ValueError(f"link must be 'logit' or 'probit', not {self.link!r}.")
        X = self._validate(X, reset=True)
        # Not an error: a transformer may have reset the index, and positions are then right.
        if is_reordered(X, y):
            warnings.warn(
                "X and y have the same index in a different order, and are matched by position. "
                "Pass y.loc[X.index] to match rows by label, or y.to_numpy() if positions agree.",
                stacklevel=2,
            )
        y = column_or_1d(y, warn=True)
        if y.dtype == object:
            # scikit-learn would fail in sorting text with a gap in it.
            require_present(pd.Series(y), "y")
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) > 2 and self.link == "probit":
            raise ValueError("Only binary classification is supported by link='probit'.")
        binary = probit_model if self.link == "probit" else logistic_model
        build: Any = softmax_model if len(self.classes_) > 2 else binary
        model = build(
            X,
            y,
            intercept=self.fit_intercept,
            prior_precision=self.prior_precision,
            # By position, as everywhere in scikit-learn.
            weights=None if sample_weight is None else np.asarray(sample_weight),
        )
        idata = laplace_fit(
            model,
            approximation=self.approximation,
            draws=self.draws,
            random_seed=int(check_random_state(self.random_state).randint(2**31)),
            progressbar=False,
            quiet=True,
        )
        self._blueprint = get_blueprint(model).without_data()
        self.posterior_: xr.Dataset = idata["posterior"].to_dataset()
        self._set_coefficients()
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability, averaged over the posterior."""
        check_is_fitted(self)
        request = make_request(self._validate(X, reset=False))
        scores = read_scores(self.posterior_, self._blueprint, np.random.default_rng(0))
        return Predictor(self._blueprint, scores)(request, threads=True)[..., 0]

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class."""
        most_probable = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_probable]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = self.link != "probit"
        return tags

    def _validate(self, X: Any, *, reset: bool) -> Any:
        """Apply scikit-learn's checks, leaving the columns of a frame to the builders."""
        if hasattr(X, "columns"):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(self, X, reset=reset, accept_sparse="csr")

    def _set_coefficients(self) -> None:
        encoding = self._blueprint.encoding
        means = np.atleast_2d(self.posterior_["beta"].mean(("chain", "draw")).to_numpy().T)
        if len(self.classes_) > 2:
            means = np.vstack([np.zeros(means.shape[1]), means])
        self.intercept_ = means[:, 0] if self.fit_intercept else np.zeros(len(means))
        # A column of ones that the intercept replaced keeps its place, with a zero.
        self.coef_ = np.zeros((len(means), len(encoding.expanded)))
        self.coef_[:, encoding.kept] = means[:, int(self.fit_intercept) :]
