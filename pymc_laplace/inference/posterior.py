"""From a target to draws and their diagnostics."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pymc_laplace.inference.frames import Frame, Warped
from pymc_laplace.inference.importance import student_t
from pymc_laplace.inference.ladder import correct, correct_mode, correct_modes
from pymc_laplace.inference.mode import Mode, NoModeError, find_mode
from pymc_laplace.inference.nested import Marginal
from pymc_laplace.inference.probe import Probe, probe
from pymc_laplace.inference.sample import Progress, Sample
from pymc_laplace.inference.search import OneTurn, find_modes
from pymc_laplace.inference.smoothing import smoothed_mode
from pymc_laplace.inference.target import Target
from pymc_laplace.inference.transport import Transport
from pymc_laplace.inference.weights import Evidence

#: Errors, in posterior sd, past which a plain approximation is called poor.
POOR = 0.1


@dataclass(frozen=True)
class Request:
    """What to draw."""

    approximation: Literal["auto", "normal", "student_t"]
    nu: float
    count: int
    rng: np.random.Generator
    progress: Progress


@dataclass(frozen=True)
class Posterior:
    """Draws, and the Laplace approximation that they started from."""

    sample: Sample
    #: The mode and J⁻¹ of the trailing coordinates: all but the random effects.
    mean: np.ndarray
    covariance: np.ndarray
    laplace_log_evidence: float
    #: Errors of the plain normal's worst mean and sd, in posterior sd.
    mean_error: float
    sd_error: float
    #: Whether those errors are past `POOR` by more than their noise.
    poor: bool
    modes: int = 1

    @property
    def evidence(self) -> Evidence:
        """The corrected evidence where it is precise, and the Laplace figure otherwise."""
        corrected = self.sample.evidence
        if corrected and corrected.usable:
            return corrected
        return Evidence(self.laplace_log_evidence, np.nan, "laplace")

    def without(self, effects: int) -> "Posterior":
        """Drop the leading coordinates from the mean and the covariance."""
        return replace(
            self, mean=self.mean[effects:], covariance=self.covariance[effects:, effects:]
        )


def _draw(target: Target, frame: Frame, request: Request) -> tuple[Sample, Probe]:
    rng, count = request.rng, request.count
    if request.approximation == "auto":
        return correct(target, frame, count, rng, request.progress)
    found = probe(Warped(target, frame), rng)
    if request.approximation == "normal":
        z = rng.normal(size=(target.size, count))
    else:
        z = student_t(target.size, count, request.nu, rng)
    return Sample(frame.place_all(z), request.approximation, count, found.pareto_k, None), found


def _summarise(
    sample: Sample,
    found: Probe | None,
    mean: np.ndarray,
    root: np.ndarray,
    laplace: float,
    modes: int = 1,
) -> Posterior:
    covariance = root @ root.T
    # The probe's first-order figures are the more precise while small; corrected draws, when not.
    measured = sample.method not in ("normal", "student_t") and sample.points.shape[1] >= 1000
    if found is None or (measured and found.mean_error > 2 * POOR):
        draws = sample.points[-len(mean) :]
        sd = draws.std(axis=1)
        mean_error = (np.abs(draws.mean(axis=1) - mean) / sd).max()
        sd_error = np.abs(np.sqrt(covariance.diagonal()) / sd - 1).max()
        return Posterior(sample, mean, covariance, laplace, mean_error, sd_error, True, modes)
    # Cutting a share of mass from a normal's tail moves its mean by about twice that, in sd.
    mean_error = max(found.mean_error, 2 * found.outside)
    poor = mean_error - 2 * found.noise > POOR or found.sd_error > POOR or found.roughness > 1
    return Posterior(sample, mean, covariance, laplace, mean_error, found.sd_error, poor)


def locate(target: Target, start: np.ndarray, request: Request) -> tuple[Target, list[Mode]]:
    """Return the target to draw from and the modes to build on, heaviest first."""
    request.progress("finding the mode", 0)
    try:
        mode = find_mode(target, start)
    except NoModeError as error:
        # On a kink or a boundary, the best point still serves to start the corrections.
        if request.approximation != "auto" or error.best is None:
            raise
        mode = smoothed_mode(target, error.best)
    if request.approximation != "auto":
        return target, [mode]
    target = OneTurn(target, mode.point) if target.angles else target
    return target, find_modes(target, mode, start, request.rng)


def fit_joint(target: Target, modes: list[Mode], request: Request) -> Posterior:
    """Approximate all coordinates together."""
    mode, found = modes[0], None
    if request.approximation != "auto":
        sample, found = _draw(target, mode.frame, request)
    elif len(modes) == 1:
        sample, found = correct_mode(target, mode, request.count, request.rng, request.progress)
    else:
        sample = correct_modes(target, modes, request.count, request.rng, request.progress)
    root = mode.precision.square_root
    return _summarise(sample, found, mode.point, root, mode.log_evidence, len(modes))


def fit_nested(
    joint: Target, start: np.ndarray, priority: np.ndarray, effects: int, request: Request
) -> Posterior:
    """Integrate the inner coordinates out, of which the first `effects` are not summarised."""
    request.progress("integrating out the effects", 0)
    if len(priority) == joint.size:
        priority = priority[:-1]  # with no hyperparameter, the last coordinate stands in for one
    marginal = Marginal(joint, start, priority)
    mode = marginal.find_mode()
    slopes = marginal.slopes[effects:].copy()
    frame = Transport(marginal, mode, bend_tails=request.approximation == "auto")
    sample, found = _draw(joint, frame, request)

    # Coefficients vary given the hyperparameters, and with them.
    kept = max(0, marginal.inner_size - effects)
    given = frame.centre.precision.whiten_gradient(np.eye(marginal.inner_size, kept, -effects))
    outer = mode.precision.square_root
    root = np.block([[given.T, slopes @ outer], [np.zeros((marginal.size, len(given))), outer]])
    mean = np.concatenate([frame.centre.point[effects:], mode.point])
    first = len(mean) - (joint.size - effects)
    return _summarise(sample, found, mean, root, mode.log_evidence).without(first)
