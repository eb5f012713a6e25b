"""Fast Laplace approximations for PyMC that measure and correct their own error."""

from pymc_laplace.errors import LaplaceError, LaplaceWarning
from pymc_laplace.fit import laplace_fit
from pymc_laplace.models.generative import generative_model
from pymc_laplace.models.gibbs import AlbertChib
from pymc_laplace.models.regression import (
    logistic_model,
    ordinal_model,
    probit_model,
    softmax_model,
)
from pymc_laplace.plots.calibration import plot_calibration
from pymc_laplace.plots.posteriors import plot_comparison, plot_contours
from pymc_laplace.plots.predictions import plot_decision_regions, plot_probability
from pymc_laplace.posterior.compare import compare_posteriors
from pymc_laplace.posterior.decide import decide
from pymc_laplace.posterior.effects import add_derived, marginal_effects, odds_ratios
from pymc_laplace.posterior.evidence import model_probabilities
from pymc_laplace.posterior.kfold import kfold
from pymc_laplace.posterior.loo import loo
from pymc_laplace.posterior.predict import predict_proba
from pymc_laplace.posterior.summary import summary

__all__ = [
    "AlbertChib",
    "LaplaceError",
    "LaplaceWarning",
    "add_derived",
    "compare_posteriors",
    "decide",
    "generative_model",
    "kfold",
    "laplace_fit",
    "logistic_model",
    "loo",
    "marginal_effects",
    "model_probabilities",
    "odds_ratios",
    "ordinal_model",
    "plot_calibration",
    "plot_comparison",
    "plot_contours",
    "plot_decision_regions",
    "plot_probability",
    "predict_proba",
    "probit_model",
    "softmax_model",
    "summary",
]


def __getattr__(name: str) -> type:
    # Lazily, and not in __all__, because scikit-learn is optional and slow to import.
    if name == "LaplaceClassifier":
        from pymc_laplace.estimator import LaplaceClassifier

        return LaplaceClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
