"""Look for other modes, and split a posterior into one part per mode."""

import numpy as np
from scipy.special import logsumexp

from pymc_laplace.errors import LaplaceError
from pymc_laplace.inference.climb import climb
from pymc_laplace.inference.frames import Warped, squared_norm
from pymc_laplace.inference.mode import Mode, NoModeError, find_mode
from pymc_laplace.inference.target import Target

MAX_MODES = 24
# A mode with less than exp(-7), about 0.1%, of the heaviest one's mass is dropped.
_NEGLIGIBLE = 7.0
_CANDIDATES = 24  # for each spread
# Operations spent on scanning the axes: a few milliseconds.
_SCAN_COST = 4e6


def _starts(target: Target, mode: Mode, origin: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Scatter points at the scales of the posterior, of the way climbed, and of plain units."""
    centre, sd = mode.point, np.linalg.norm(mode.precision.square_root, axis=1)
    travelled = np.abs(centre - origin) + sd
    spreads = [(centre, k * sd) for k in (5, 20, 100)]
    spreads += [(origin, spread) for spread in (travelled, 3 * travelled, 1.0, 4.0, 20.0)]
    noise = rng.normal(size=(len(spreads), _CANDIDATES, target.size))
    points = np.stack([at + spread * z for (at, spread), z in zip(spreads, noise, strict=True)])
    values = np.nan_to_num(target.density(points.reshape(-1, target.size).T), nan=-np.inf)
    # From each spread, some of the best for narrow basins and some middling for far ones.
    ranks = np.argsort(-values.reshape(len(spreads), -1), axis=1)[:, [0, 1, 5, 11]]
    chosen = np.take_along_axis(points, ranks[..., None], axis=1).reshape(-1, target.size)
    return np.vstack([chosen, 2 * origin - centre, -centre, _bumps(target, centre, sd)]).T


def _bumps(target: Target, centre: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the highest local peaks along the axes, which reveal even very narrow basins."""
    steps = int(np.clip(_SCAN_COST / (2 * target.size * (target.cost + target.size)), 0, 256))
    if steps < 8:
        return np.empty((0, target.size))
    axes = np.vstack([np.diag(sd), -np.diag(sd)])
    points = centre + axes[:, None] * np.geomspace(2, 5000, steps)[:, None]
    values = target.density(points.reshape(-1, target.size).T).reshape(len(axes), steps)
    middle = values[:, 1:-1]
    peaks = (middle > values[:, :-2]) & (middle > values[:, 2:])
    return points[:, 1:-1][peaks][np.argsort(-middle[peaks])[:8]]


class _Neighbourhoods:
    """Whitened distances to each of several modes."""

    def __init__(self, modes: list[Mode]) -> None:
        self.centres = np.stack([mode.point for mode in modes])[..., None]
        self.whiteners = np.linalg.inv(np.stack([mode.precision.square_root for mode in modes]))

    def offsets(self, points: np.ndarray) -> np.ndarray:
        return self.whiteners @ (points - self.centres)

    def hold(self, points: np.ndarray, radius: float) -> np.ndarray:
        return ((self.offsets(points) ** 2).sum(axis=1) < radius**2).any(axis=0)


def find_modes(
    target: Target, first: Mode, origin: np.ndarray, rng: np.random.Generator
) -> list[Mode]:
    """Return the modes that carry mass, heaviest first, searching on while new ones turn up."""
    if target.is_concave:
        return [first]
    rough = target.sketch(4000) or target
    modes, searched, fruitless = [first], 0, 0
    while fruitless < len(_heavy(modes)) ** 0.5:
        heavy = _heavy(modes)
        if len(heavy) > MAX_MODES:
            raise LaplaceError(
                f"The posterior has more than {MAX_MODES} modes of like mass. If they are "
                "relabellings of each other, order the components (transform=ordered) or fix a "
                "sign; otherwise use pm.sample_smc."
            )
        base = heavy[searched % len(heavy)]
        found = _search_from(target, rough, base, modes, origin, rng)
        fruitless = (
            0 if any(m is h for m in found for h in _heavy(modes + found)) else fruitless + 1
        )
        modes, searched = modes + found, searched + 1
    return _heavy(modes)


def _heavy(modes: list[Mode]) -> list[Mode]:
    ranked = sorted(modes, key=lambda mode: -mode.log_evidence)
    return [mode for mode in ranked if mode.log_evidence > ranked[0].log_evidence - _NEGLIGIBLE]


def _search_from(
    target: Target,
    rough: Target,
    base: Mode,
    modes: list[Mode],
    origin: np.ndarray,
    rng: np.random.Generator,
) -> list[Mode]:
    frame, known = base.frame, _Neighbourhoods(modes)
    starts = _Neighbourhoods([base]).offsets(_starts(rough, base, origin, rng))[0]
    ends, values = climb(
        Warped(rough, frame), starts, 50, 1e-2, lambda z: known.hold(frame.place(z).points, 2)
    )
    points = frame.place(ends).points
    # A broad mode can be low and still heavy, so the bar is generous.
    floor = Warped(rough, frame).density(np.zeros((target.size, 1)))[0] - 3 * _NEGLIGIBLE
    found: list[Mode] = []
    tried, repeats = np.empty((target.size, 0)), 0
    for index in np.argsort(-values):
        point, end = points[:, [index]], ends[:, [index]]
        if values[index] < floor - target.size or repeats > 4:
            break
        if known.hold(point, 2)[0] or (squared_norm(tried - end) < 4).any():
            continue
        tried = np.hstack([tried, end])
        try:
            mode = find_mode(target, point[:, 0])
        except NoModeError:
            repeats += 1
            continue
        if known.hold(mode.point[:, None], 0.1)[0]:
            repeats += 1
        else:
            found.append(mode)
            known = _Neighbourhoods(modes + found)
    return found


class Share(Target):
    """The part of a target that belongs to one of its modes. The parts add up to the whole.

    A point is shared out in proportion to the modes' normal approximations.
    """

    def __init__(self, target: Target, modes: list[Mode], own: int) -> None:
        self.target, self.own = target, own
        self.size, self.cost, self.streamed = target.size, target.cost, target.streamed
        self._near = _Neighbourhoods(modes)
        self._heights = np.array([mode.value for mode in modes])[:, None]

    def _log_shares(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._near.offsets(points)
        heights = self._heights - 0.5 * (offsets**2).sum(axis=1)
        return heights - logsumexp(heights, axis=0), offsets

    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        return self.target.density(points) + self._log_shares(points)[0][self.own]

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        values, gradients = self.target.gradient(points)
        shares, offsets = self._log_shares(points)
        slopes = -self._near.whiteners.swapaxes(1, 2) @ offsets
        change = slopes[self.own] - (np.exp(shares)[:, None] * slopes).sum(axis=0)
        return values + shares[self.own], gradients + change

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass."""
        return self.target.supports(points)


class OneTurn(Target):
    """A target whose angles are kept within half a turn of a centre, so that its mass is finite."""

    def __init__(self, target: Target, centre: np.ndarray) -> None:
        self.target, self._centre = target, centre[target.angles, None]
        self.size, self.cost, self.streamed = target.size, target.cost, target.streamed

    def _within(self, points: np.ndarray) -> np.ndarray:
        return (np.abs(points[self.target.angles] - self._centre) <= np.pi).all(axis=0)

    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        return np.where(self._within(points), self.target.density(points), -np.inf)

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        values, gradients = self.target.gradient(points)
        return np.where(self._within(points), values, -np.inf), gradients
