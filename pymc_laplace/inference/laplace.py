"""The plain Laplace approximation that a fit started from, and how far off it was."""

from typing import NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.diagnostics.gaussian_error import GaussianError
from pymc_laplace.inference.optimize.locate import Located
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.samplers.sample import Sample


class Laplace(NamedTuple):
    """The heaviest mode's normal, over all the coordinates but the effects."""

    mean: np.ndarray
    covariance: np.ndarray
    log_evidence: float
    modes: int
    #: Errors of its worst mean and sd, in posterior sd.
    mean_error: float
    sd_error: float
    #: Whether those errors are past the limit by more than their noise.
    poor: bool


def summarise(located: Located, error: GaussianError, sample: Sample, effects: int) -> Laplace:
    """Describe the coordinates after the first `effects`."""
    modes = located.survey.modes
    mean, root, start = modes[0].point, modes[0].precision.root, effects
    if isinstance(marginal := located.outer, Marginal):
        # Coefficients vary given the hyperparameters, and with them.
        (point, _, factors), slopes = marginal.tangent(mean)
        size, first = marginal.block.size, min(effects, marginal.block.size)
        given = factors.whiten_gradient(np.eye(size, size - first, -first))
        root = np.block([[given.T, slopes[first:] @ root], [np.zeros((len(root), size)), root]])
        mean, start = point[first:, 0], effects - first
    mean, covariance = mean[start:], root[start:] @ root[start:].T
    # Cutting a share of mass from a normal's tail moves its mean by about twice that, in sd.
    errors = max(error.mean_error, 2 * error.outside), error.sd_error
    poor = max(errors[0] - 2 * error.noise, errors[1]) > settings.LIMIT or error.roughness > 1
    # First-order figures are the more precise while small; corrected draws, when not.
    is_corrected = sample.method not in ("normal", "student_t") and len(mean)
    is_corrected = is_corrected and sample.points.shape[1] >= settings.FEWEST_DRAWS
    if is_corrected and (len(modes) > 1 or errors[0] > 2 * settings.LIMIT):
        draws = sample.points[-len(mean) :]
        sd = draws.std(axis=1)
        offsets = (draws.mean(axis=1) - mean) / sd, np.sqrt(covariance.diagonal()) / sd - 1
        errors = np.abs(offsets[0]).max(), np.abs(offsets[1]).max()
    return Laplace(mean, covariance, modes[0].log_evidence, len(modes), *errors, poor)
