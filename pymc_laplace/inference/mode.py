"""Find a mode by damped Newton steps, and make sure that it is one.

Progress is measured by the Newton decrement g'J⁻¹g, the squared distance to the mode in
posterior standard deviations, so nothing depends on the variables' units.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import sparse

from pymc_laplace.inference.climb import climb
from pymc_laplace.inference.frames import Gaussian, Warped, squared_norm
from pymc_laplace.inference.precision import (
    Elimination,
    NotPositiveDefiniteError,
    Precision,
    unit_scale,
)
from pymc_laplace.inference.target import Expansion, Target

_MAX_ITERATIONS = 200
# A decrement at which the mode is 3e-5 sd away. Cheap targets go on to rounding error.
_CONVERGED, _POLISHED = 1e-9, 1e-18
# The curvature must predict the gradient this far from the mode (in sd), to within this share.
_NEARBY, _AGREEMENT = 1e-3, 0.1
# A decrement from which one more step may converge, and the agreement that then shows it has.
_NEARLY, _CLOSE_AGREEMENT = 1e-5, 1e-4
_STREAMED_SKETCH = 8_000_000  # rows × parameters


@dataclass(frozen=True)
class Mode:
    """A local maximum and the factored negative Hessian there."""

    point: np.ndarray
    value: float
    precision: Precision

    @property
    def frame(self) -> Gaussian:
        """The frame of the normal approximation."""
        return Gaussian(self.point, self.precision)

    @property
    def log_evidence(self) -> float:
        """The Laplace estimate of the log of the mass around the mode."""
        return self.value + 0.5 * (len(self.point) * np.log(2 * np.pi) - self.precision.log_det)


class NoModeError(Exception):
    """The search ended somewhere that is not a smooth, strict maximum.

    `blame` weighs each coordinate's part in the bad direction. `best` is the highest point, if
    the trouble is that the density is not smooth there.
    """

    def __init__(
        self,
        reason: Literal["start", "flat", "unbounded", "rough"],
        blame: np.ndarray,
        best: np.ndarray | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.blame, self.best = reason, np.abs(np.nan_to_num(blame, nan=1)), best


def _is_finite(here: Expansion) -> bool:
    entries = here.curvature.data if sparse.issparse(here.curvature) else here.curvature
    return bool(np.isfinite(here.value + here.gradient.sum() + entries.sum()))


def _usable_start(target: Target, start: np.ndarray) -> tuple[np.ndarray, Expansion]:
    here = target.expand(start)
    if _is_finite(here):
        return start, here
    rng = np.random.default_rng(0)
    for size in np.geomspace(1e-3, 10, 3 if target.expensive else 24):
        point = start + size * rng.uniform(-1, 1, len(start))
        if _is_finite(moved := target.expand(point)):
            return point, moved
    raise NoModeError("start", ~np.isfinite(here.gradient) * 1.0)


def _factor(curvature: Any, elimination: Elimination | None) -> tuple[Precision, bool]:
    """Factor the curvature, damped if need be, and tell whether it needed none."""
    for damping in (0, 1e-9, 1e-5, 1e-3, *(0.03 * 4.0 ** np.arange(40))):
        try:
            precision = Precision(curvature, elimination, damping)
        except NotPositiveDefiniteError:
            continue
        # Damping that only just suffices gives a nearly singular matrix, and a wild step.
        return (
            Precision(curvature, elimination, 2 * damping) if damping else precision
        ), not damping
    raise NoModeError("flat", curvature.diagonal() <= 0)


def _line_search(
    target: Target, point: np.ndarray, value: float, step: np.ndarray, gain: float
) -> float:
    """Return a multiple of the step that raises the density, or zero."""

    def rise(length: float) -> float:
        return target.density((point + length * step)[:, None])[0] - value

    length = min(1.0, target.longest_step / np.abs(step).max())
    while not np.inf > (found := rise(length)) > 1e-4 * length * gain:
        length /= 4
        if length * gain < 1e-14 * max(1, abs(value)) or length < 1e-40:
            return 0.0
    # A quadratic would gain half; more than that means that the top is further on.
    while (
        found > 0.6 * length * gain and length < 8 and np.inf > (more := rise(2 * length)) > found
    ):
        length, found = 2 * length, more
    return length


def _leave_saddle(target: Target, point: np.ndarray, here: Expansion) -> np.ndarray:
    """Step along the direction of negative curvature, or refuse if there is only a flat one."""
    if sparse.issparse(here.curvature):
        raise NoModeError("flat", here.curvature.diagonal() <= 0)
    scale = unit_scale(here.curvature.diagonal())
    values, vectors = np.linalg.eigh(here.curvature * scale * scale[:, None])
    if values[0] < -1e-7:
        for step in (scale * vectors[:, 0], -scale * vectors[:, 0]):
            if length := _line_search(target, point, here.value, step, -values[0]):
                return point + length * step
    raise NoModeError("flat", np.linalg.norm(vectors[:, values <= max(values[0], 1e-11)], axis=1))


def _curvature_is_costly(target: Target) -> bool:
    """Tell whether one curvature costs as much as the gradients of a whole quasi-Newton climb."""
    return target.size > 300 and not target.streamed


def newton(
    target: Target, start: np.ndarray, tolerance: float, elimination: Elimination | None = None
) -> Mode:
    """Climb until the curvature is positive definite and the decrement is below `tolerance`."""
    point, here = _usable_start(target, start)
    previous, stalls = np.inf, 0
    for _ in range(_MAX_ITERATIONS):
        precision, definite = _factor(here.curvature, elimination)
        step = precision.solve(here.gradient[:, None])[:, 0]
        gain = float(here.gradient @ step)
        at_rounding_error = previous / 10 < gain < _CONVERGED
        previous = gain
        if definite and (gain < tolerance or at_rounding_error):
            return Mode(point + step, here.value + gain / 2, precision)

        if definite and elimination is None and _curvature_is_costly(target) and gain > _NEARLY:
            moved = approach(target, point, precision, tolerance / 3)
            if not np.array_equal(moved, point) and _is_finite(there := target.expand(moved)):
                point, here = moved, there
                continue
        # Close to the mode the full step is right, and trying it first saves a pass.
        if definite and (gain < 1 or target.streamed) and np.abs(step).max() < target.longest_step:
            there = target.expand(point + step)
            if _is_finite(there) and there.value >= here.value - 1e-13 * abs(here.value):
                point, here = point + step, there
                continue
        if not definite and gain < _CONVERGED:
            moved = _leave_saddle(target, point, here)
        elif (length := _line_search(target, point, here.value, step, gain)) and stalls < 12:
            stalls += length < 1e-3 and (definite or length * gain < 1e-3)
            moved = point + length * step
        elif definite and gain < max(1e-5, 100 * tolerance):
            return Mode(point, here.value, precision)  # rounding hides so small a rise
        else:
            raise NoModeError("rough", here.gradient * precision.scale, point)
        point, here = moved, target.expand(moved)
        if not _is_finite(here):
            break
    raise NoModeError("unbounded", point - start)


def approach(target: Target, start: np.ndarray, guide: Precision, tolerance: float) -> np.ndarray:
    """Close in on the mode with gradients alone, guided by a curvature from elsewhere."""
    frame = Gaussian(start, guide)
    z, _ = climb(Warped(target, frame), np.zeros((len(start), 1)), 25, tolerance)
    return frame.place(z).points[:, 0]


def _start_from_sketch(target: Target, start: np.ndarray) -> np.ndarray | None:
    """Let a subsample do the long climb, so that all the data need the curvature only once."""
    # A streamed pass is so slow that a subsample as large as fits in memory repays itself.
    rows = _STREAMED_SKETCH // target.size if target.streamed else 100 * target.size
    sketch = target.sketch(max(4000, rows))
    if sketch is None:
        return None
    try:
        rough = newton(sketch, start, tolerance=target.size)
    except NoModeError:
        return None  # as when only the subsample is separated
    if target.streamed:
        return rough.point
    return approach(target, rough.point, rough.precision, _NEARLY / 3)


def _verify(target: Target, mode: Mode) -> bool:
    """Check that the curvature describes the neighbourhood, and tell whether it does so closely.

    It does not on a kink or a boundary, nor where the density only levels off, as under
    separation: there the decrement vanishes while the standard deviation grows without limit.
    """
    half = np.random.default_rng(0).normal(size=(target.size, 1 if target.expensive else 3))
    z = _NEARBY * np.hstack([half, -half])
    values, gradients = Warped(target, mode.frame).gradient(z)
    if not np.isfinite(values + gradients.sum(axis=0)).all():
        steps = _NEARBY * np.diag(mode.precision.scale)
        outside = [~target.supports(mode.point[:, None] + side * steps) for side in (3, -3)]
        raise NoModeError("rough", 1e-9 + (outside[0] | outside[1]), mode.point)
    misfit = np.abs(mode.precision.colour(gradients + z)).max(axis=1)
    misfit /= _NEARBY * np.linalg.norm(mode.precision.square_root, axis=1)
    if misfit.max() > _AGREEMENT:
        raise NoModeError("flat", misfit)
    plus, minus = np.hsplit(gradients + z, 2)
    centred = squared_norm((plus + minus) / 2).max() < _CONVERGED
    return bool(centred and np.abs(plus - minus).max() / (2 * _NEARBY) < _CLOSE_AGREEMENT)


def find_mode(target: Target, start: np.ndarray) -> Mode:
    """Find the mode uphill of `start`, or raise `NoModeError`."""
    if (near := _start_from_sketch(target, start)) is not None:
        # On long data the curvature barely changes over the last step, which saves passes.
        mode = newton(target, near, _NEARLY)
        if _verify(target, mode):
            return mode
        start = mode.point
    mode = newton(target, start, _CONVERGED if target.expensive else _POLISHED)
    _verify(target, mode)
    return mode
