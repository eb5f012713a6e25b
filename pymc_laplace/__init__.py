"""Fast Laplace approximations for PyMC that measure and correct their own error."""

from pymc_laplace.decision import decide
from pymc_laplace.errors import LaplaceError, LaplaceWarning
from pymc_laplace.fit import laplace_fit
from pymc_laplace.models.generative import generative_model
from pymc_laplace.models.regression import logistic_model, probit_model, softmax_model
from pymc_laplace.predict import predict_proba
from pymc_laplace.selection import loo, model_probabilities

__all__ = [
    "LaplaceError",
    "LaplaceWarning",
    "decide",
    "generative_model",
    "laplace_fit",
    "logistic_model",
    "loo",
    "model_probabilities",
    "predict_proba",
    "probit_model",
    "softmax_model",
]


def __getattr__(name: str) -> type:
    # Lazily, and not in __all__, because scikit-learn is optional and slow to import.
    if name == "LaplaceClassifier":
        from pymc_laplace.estimator import LaplaceClassifier

        return LaplaceClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
