"""Fast Laplace approximations for PyMC that measure and correct their own error."""

from pymc_laplace.decision import decide
from pymc_laplace.errors import LaplaceError, LaplaceWarning
from pymc_laplace.models.regression import logistic_model, probit_model, softmax_model
from pymc_laplace.predict import predict_proba

__all__ = [
    "LaplaceError",
    "LaplaceWarning",
    "decide",
    "logistic_model",
    "predict_proba",
    "probit_model",
    "softmax_model",
]
