"""Find a mode by damped Newton steps, and make sure that it is one.

Progress is measured by the Newton decrement g'J⁻¹g, the squared distance to the mode in
posterior standard deviations, so nothing depends on the variables' units.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, Expansion, second_differences, valid
from pymc_laplace.inference.linalg.dense import Precision, unit_scale
from pymc_laplace.inference.optimize.lbfgs import lbfgs
from pymc_laplace.inference.transforms.base import Gaussian, TransformedDensity, squared_norm


@dataclass(frozen=True)
class Mode:
    """A local maximum and the factored negative Hessian there."""

    point: np.ndarray
    value: float
    precision: Precision

    @property
    def transform(self) -> Gaussian:
        """The transform of the normal approximation."""
        return Gaussian(self.point, self.precision)

    @property
    def log_evidence(self) -> float:
        """The Laplace estimate of the log of the mass around the mode."""
        return self.value + 0.5 * (len(self.point) * np.log(2 * np.pi) - self.precision.log_det)

    def distance(self, points: np.ndarray) -> np.ndarray:
        """Return how many sd from the mode each point is."""
        return np.sqrt(squared_norm(self.precision.whiten(points - self.point[:, None])))


class NoMode(NamedTuple):
    """Why a search ended somewhere that is not a smooth, strict maximum."""

    reason: Literal["start", "flat", "unbounded", "rough"]
    #: Each coordinate's part in the bad direction.
    blame: np.ndarray
    #: The highest point reached.
    best: np.ndarray


def _is_finite(here: Expansion) -> bool:
    return bool(np.isfinite(here.value + here.gradient.sum() + here.curvature.sum()))


def _factor(curvature: np.ndarray) -> tuple[Precision | None, bool]:
    """Factor the curvature, damped if need be (Marquardt, 1963), and tell if it needed none."""
    for damping in settings.DAMPINGS:
        try:
            precision = Precision(curvature, damping)
        except np.linalg.LinAlgError:
            continue
        # Damping that only just suffices gives a nearly singular matrix, and a wild step.
        return Precision(curvature, 2 * damping) if damping else precision, not damping
    return None, False


def _line_search(
    density: Density, point: np.ndarray, value: float, step: Any, gain: float
) -> float:
    """Return a multiple of the step that raises the density, or zero."""

    def rise(length: float) -> float:
        return density.log_density((point + length * step)[:, None])[0] - value

    length = 1.0
    while not np.inf > (found := rise(length)) > settings.ARMIJO * length * gain:
        length /= 4
        if not length * gain > settings.ROUNDING * max(1, abs(value)) or length < 1e-40:
            return 0.0
    # A quadratic would gain half; more than that means that the top is further on.
    while (
        found > 0.6 * length * gain and length < 8 and np.inf > (more := rise(2 * length)) > found
    ):
        length, found = 2 * length, more
    return length


def _leave_saddle(density: Density, point: np.ndarray, here: Expansion) -> np.ndarray | NoMode:
    """Step along the direction of negative curvature, unless there is only a flat one."""
    scale = unit_scale(here.curvature.diagonal())
    values, vectors = np.linalg.eigh(here.curvature * scale * scale[:, None])
    if values[0] < -np.sqrt(settings.ROUNDING):
        for step in (scale * vectors[:, 0], -scale * vectors[:, 0]):
            if length := _line_search(density, point, here.value, step, -values[0]):
                return point + length * step
    flat = values <= max(values[0], 10 * settings.SMALLEST_PIVOT)
    return NoMode("flat", np.linalg.norm(vectors[:, flat], axis=1), point)


def newton(
    density: Density, start: np.ndarray, tolerance: float, reach: Any = np.inf
) -> Mode | NoMode:
    """Climb until the curvature is positive definite and the decrement is below `tolerance`.

    No coordinate moves by more than its `reach` in one step.
    """
    point, here = start, density.expand(start)
    if not _is_finite(here):
        return NoMode("start", ~np.isfinite(here.gradient) * 1.0, start)
    previous, stalls = np.inf, 0
    for _ in range(settings.NEWTON_STEPS):
        precision, definite = _factor(here.curvature)
        if precision is None:
            return NoMode("flat", here.curvature.diagonal() <= 0, point)
        step = precision.solve(here.gradient[:, None])[:, 0]
        gain = float(here.gradient @ step)
        at_rounding_error, previous = previous / 10 < gain < settings.CONVERGED, gain
        if definite and (gain < tolerance or at_rounding_error):
            return Mode(point + step, here.value + gain / 2, precision)
        shrink = max(1, np.abs(step / reach).max())
        step, gain = step / shrink, gain / shrink

        # Past this size, one curvature costs as much as a whole climb by gradients.
        if definite and density.size > settings.QUASI_NEWTON_SIZE and not _by_passes(density):
            moved = approach(density, point, precision, tolerance / 3) if gain > 1e-5 else point
            if not np.array_equal(moved, point) and _is_finite(there := density.expand(moved)):
                point, here = moved, there
                continue
        # Close to the mode the full step is right, and trying it first saves a pass.
        if definite and (gain < 1 or _by_passes(density)):
            there = density.expand(point + step)
            if _is_finite(there) and there.value >= here.value - settings.ROUNDING * abs(
                here.value
            ):
                point, here = point + step, there
                continue
        if not definite and gain < settings.CONVERGED:
            if isinstance(away := _leave_saddle(density, point, here), NoMode):
                return away
        elif (length := _line_search(density, point, here.value, step, gain)) and stalls < 12:
            stalls += length < 1e-3 and (definite or length * gain < 1e-3)
            away = point + length * step
        elif definite and gain < max(settings.NEARLY_CONVERGED, 100 * tolerance):
            return Mode(point, here.value, precision)  # rounding hides so small a rise
        else:
            return NoMode("rough", here.gradient * precision.scale, point)
        if not _is_finite(here := density.expand(away)):
            break
        point = away
    return NoMode("unbounded", point - start, point)


def _by_passes(density: Density) -> bool:
    """Tell whether a call costs much the same however little it asks, as on data from disk."""
    return density.cost.call > settings.SLOW_CALL


def approach(density: Density, start: np.ndarray, guide: Precision, tolerance: float) -> np.ndarray:
    """Close in on the mode with gradients alone, guided by a curvature from elsewhere."""
    whitened = TransformedDensity(density, Gaussian(start, guide))
    z, _ = lbfgs(whitened, np.zeros((len(start), 1)), settings.CLIMB_STEPS, tolerance)
    return whitened.transform.forward(z).points[:, 0]


def _verify(density: Density, mode: Mode) -> NoMode | bool:
    """Check that the curvature describes the neighbourhood, and tell whether it does so closely.

    It does not on a kink or a boundary, nor where the density only levels off, as under
    separation: there the decrement vanishes while the standard deviation grows without limit.
    """
    pairs, near = density.cost.affords(settings.INSTANT, 1, 3), settings.NEARBY
    half = np.random.default_rng(0).normal(size=(density.size, pairs))
    z = near * np.hstack([half, -half])
    values, gradients = TransformedDensity(density, mode.transform).gradient(z)
    if not np.isfinite(values + gradients.sum(axis=0)).all():
        steps = near * np.diag(mode.precision.scale)
        outside = [~density.supports(mode.point[:, None] + side * steps) for side in (3, -3)]
        return NoMode("rough", settings.ROUNDING + (outside[0] | outside[1]), mode.point)
    misfit = np.abs(mode.precision.colour(gradients + z)).max(axis=1) / (near * mode.precision.sd)
    if misfit.max() > settings.LIMIT:
        return NoMode("flat", misfit, mode.point)
    plus, minus = np.hsplit(gradients + z, 2)
    centred = squared_norm((plus + minus) / 2).max() < settings.CONVERGED
    return bool(centred and np.abs(plus - minus).max() / (2 * near) < settings.CURVATURE_STEP)


def find_mode(density: Density, start: np.ndarray, polish: bool = False) -> Mode | NoMode:
    """Find the mode uphill of `start`. `polish` takes a cheap density on to rounding error."""
    # A subsample does the long climb, so that all the data may need the curvature only once.
    subsample = density.subsampled()
    rough = None if subsample is density else newton(subsample, start, density.size)
    if isinstance(rough, Mode):
        near = rough.point
        if not _by_passes(density):
            near = approach(density, near, rough.precision, settings.NEARLY_CONVERGED / 3)
        if isinstance(mode := newton(density, near, settings.NEARLY_CONVERGED), NoMode):
            return mode
        if verdict := _verify(density, mode):
            return mode if verdict is True else verdict
        start = mode.point
    polish = polish and density.cost.of(density.size) < settings.INSTANT
    mode = newton(density, start, settings.CONVERGED ** (1 + polish))
    verdict = mode if isinstance(mode, NoMode) else _verify(density, mode)
    return verdict if isinstance(verdict, NoMode) else mode


def local_root(density: Density, point: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Refit the root of a covariance to the density's shape within about an sd of a point.

    Differences this wide need no gradient, and smooth over kinks and steps.
    """
    for _ in range(settings.RESCALINGS):
        curvature = second_differences(density.log_density, point, root / 2).curvature
        # A wall within reach says that the scale is too wide.
        walls = ~np.isfinite(curvature.diagonal())
        curvature = np.where(np.isfinite(curvature), 4 * curvature, 0) + np.diag(2.0 * walls)
        bends, axes = np.linalg.eigh(curvature)
        bends = np.abs(bends).clip(settings.MOST_GROWTH**-2, settings.MOST_GROWTH**4)
        root = root @ axes * bends**-0.5
        if bends.max() < settings.MOST_GROWTH**2:
            break
    return root


def smoothed_mode(density: Density, point: np.ndarray) -> Mode | NoMode:
    """Fit a normal around a highest point that has no curvature, as on a kink or a boundary."""
    size, value = density.size, float(valid(density.log_density(point[:, None]))[0])
    # Bisect for how far each coordinate goes, on its freer side, before the density falls by ½.
    widest = -np.log(settings.ROUNDING)
    low, high = np.full((2, 2 * size), [[-widest], [widest]])
    for _ in range(8):
        middle = (low + high) / 2
        moves = np.hstack([np.eye(size), -np.eye(size)]) * np.exp(middle)
        within = density.log_density(point[:, None] + moves) > value - 0.5
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    widths = high.reshape(2, -1).max(axis=0)
    if (widths == widest).any():
        return NoMode("flat", widths == widest, point)
    # On the very edge of a step or a wall, no scale would fit, so the centre moves away from it.
    centre = point + np.subtract(*np.exp(low).reshape(2, -1)) / 2
    point = centre if density.log_density(centre[:, None])[0] > value - size / 2 else point
    root = np.diag(np.exp(widths))
    if size <= settings.MIXTURE_SIZE:
        root = local_root(density, point, root)
    inverse = np.linalg.inv(root)
    return Mode(point, value, Precision(inverse.T @ inverse, 10 * settings.SMALLEST_PIVOT))
