"""Look for every mode, ridge and plateau, starting from the prior.

The prior knows each variable's units and origin. Its draws are climbed, and each coordinate is
scanned across its range. Every point visited is then checked for mass that the modes' normal
approximations do not account for.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, Restricted, valid
from pymc_laplace.inference.optimize.lbfgs import lbfgs
from pymc_laplace.inference.optimize.newton import Mode, NoMode
from pymc_laplace.inference.transforms.base import TransformedDensity, squared_norm


class Effort(NamedTuple):
    """How many prior draws to evaluate, how many to climb, and how many points in each scan."""

    draws: int
    climbs: int
    scan: int


@dataclass
class Survey:
    """The modes of a density, and the points that were visited in search of them."""

    found: list[Mode] = field(default_factory=list)
    points: list[np.ndarray] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)
    #: The lowest and highest values, as columns, between which the prior has its mass.
    limits: Any = (-np.inf, np.inf)
    #: Whether the search ended because it had stopped finding modes.
    complete: bool = True

    @property
    def modes(self) -> list[Mode]:
        """The modes that carry mass, heaviest first."""
        ranked = sorted(self.found, key=lambda mode: -mode.log_evidence)
        return [m for m in ranked if m.log_evidence > ranked[0].log_evidence - settings.FAINTEST]

    def distance(self, points: np.ndarray) -> np.ndarray:
        """Return how many sd each point is from the nearest mode that carries mass."""
        return np.min([mode.distance(points) for mode in self.modes], axis=0)

    def bounds(self, points: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the log, and its gradient, of a factor that cuts off what is absurdly far out.

        Beyond the prior's range, and far from any mode, a density that is high is rounding error.
        """
        inside = (points >= self.limits[0]) & (points <= self.limits[1])
        for mode in self.modes:
            reach = settings.DEEPEST * mode.precision.sd[:, None]
            inside |= np.abs(points - mode.point[:, None]) < reach
        return np.where(inside.all(axis=0), 0, -np.inf), 0.0

    def visited(self, depth: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the points within a depth of the heaviest mode's height, and their falls."""
        points = np.hstack([self.modes[0].point[:, None], *self.points])
        falls = np.concatenate([[0], self.modes[0].value - np.concatenate([[], *self.values])])
        return points[:, falls < depth], falls[falls < depth]

    def outliers(self) -> np.ndarray:
        """Return the points that may stand for mass far from any mode, the likeliest first."""
        points, falls = self.visited(settings.DEEPEST)
        distance = self.distance(points)
        # A ridge of this length adds to a variance in proportion to its cube.
        importance = 3 * np.log1p(distance) - falls
        is_far = distance > settings.FAR * (1 + np.sqrt(2 * np.maximum(falls, 0)))
        chosen = np.flatnonzero(is_far & (importance > -settings.NEGLIGIBLE))
        return points[:, chosen[np.argsort(-importance[chosen])]]


def explore(
    density: Density,
    first: Mode,
    prior: np.ndarray,
    effort: Effort,
    polish: Callable[[np.ndarray], Mode | NoMode],
    values: np.ndarray,
) -> Survey | NoMode:
    """Search on from a first mode, for as long as new ones turn up.

    `prior` holds draws, of which the leading ones have the log densities `values`. `polish` climbs
    from a point to its mode. A `NoMode` is returned if a point as high as any mode leads to none.
    """
    low, high = np.quantile(prior, [0.001, 0.999], axis=1, keepdims=True)
    survey = Survey([first], limits=(2 * low - high, 2 * high - low))
    bounded = Restricted(density, survey.bounds)
    # Peaks among the draws find narrow basins. The others are unselected, and find broad ones.
    best = _peaks(prior / (high - low), values)[: 2 * effort.climbs // 3]
    queue = np.r_[best, np.setdiff1d(np.arange(prior.shape[1]), best)]
    # A scan's points follow the prior, then cover evenly its range and its tails.
    even, beyond = effort.scan // 2, np.linspace(1, 0.5, effort.scan // 16)
    shares = (np.arange(effort.scan - even) + 0.5) / (effort.scan - even)
    margin = 0.25 * bool(len(beyond))
    places = np.r_[-beyond, np.linspace(-margin, 1 + margin, even), 1 + beyond]
    ranges = np.hstack([np.quantile(prior, shares, axis=1).T, low + (high - low) * places])
    centre, fruitless = np.median(prior, axis=1), 0
    seen, heights = [prior[:, : len(values)]], [values]
    for search in range(settings.SEARCHES):
        modes = survey.modes
        base = modes[search % len(modes)]
        starts = [prior[:, queue[search * effort.climbs :][: effort.climbs]]]
        if effort.climbs:
            # Its images under a change of sign, about the prior's centre and about zero.
            starts.append(np.stack([2 * centre - base.point, -base.point], axis=1))
        starts.append(_scan(bounded, base, ranges, seen, heights))
        ends, tops = _climb(bounded, base, np.hstack(starts), survey, seen, heights)
        if not (effort.climbs or search):
            highest = np.argsort(-values)[:2]
            ends, tops = np.hstack([ends, prior[:, highest]]), np.r_[tops, values[highest]]
        survey.points += seen
        survey.values += heights
        seen, heights = [], []
        if failure := _add_modes(density, survey, ends, tops, polish):
            return failure
        is_new = not {*map(id, survey.modes)} <= {*map(id, modes)}
        fruitless = 0 if is_new else fruitless + 1
        # Among m modes, about m log m starts are needed to visit each (the coupon collector).
        count = len(survey.modes)
        if fruitless * max(effort.climbs, 1) >= max(1, 2 * count * np.log(count)):
            return survey
        if count > settings.MOST_MODES:
            break
    survey.complete = False
    return survey


def _peaks(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rank the best points by how far each is from a better one (Preuss, 2010).

    Ranked by height alone, they would all be in the widest or likeliest basin.
    """
    best = np.argsort(-values)[: max(settings.CLIMBS, len(values) // 8)]
    x = np.nan_to_num(points[:, best] - points[:, best[:1]])
    gaps = squared_norm(x) + squared_norm(x)[:, None] - 2 * x.T @ x
    gaps[np.triu_indices(len(best))] = np.inf
    return best[np.argsort(-gaps.min(axis=1, initial=np.inf))]


def _scan(
    density: Density, mode: Mode, ranges: np.ndarray, seen: list, heights: list
) -> np.ndarray:
    """Move each coordinate across its prior's range and beyond, and return the local peaks."""
    size = len(ranges)
    lines = np.sort(np.hstack([ranges, mode.point[:, None]]))
    peaks, tops = [], []
    for axes in np.array_split(np.arange(size), 1 + lines.size * size // settings.IN_MEMORY):
        points = np.tile(mode.point[:, None, None], (1, len(axes), lines.shape[1]))
        points[axes, np.arange(len(axes))] = lines[axes]
        moved, values = lines[axes] != mode.point[axes, None], np.full(points.shape[1:], mode.value)
        values[moved] = valid(density.log_density(points[:, moved]))
        padded = np.pad(values, ((0, 0), (1, 1)), constant_values=-np.inf)
        is_peak = (values > padded[:, :-2]) & (values >= padded[:, 2:]) & moved
        is_high = values > values.max() - settings.DEEPEST
        seen.append(points[:, is_high])
        heights.append(values[is_high])
        peaks.append(points[:, is_peak])
        tops.append(values[is_peak])
    return np.hstack(peaks)[:, np.argsort(-np.concatenate(tops))[: settings.CLIMBS]]


def _climb(
    density: Density, base: Mode, starts: np.ndarray, survey: Survey, seen: list, heights: list
) -> tuple[np.ndarray, np.ndarray]:
    """Climb until at a peak or a known mode. The way leads along ridges, so it is recorded."""
    if not starts.size:
        return starts, np.empty(0)
    whitened, offset = TransformedDensity(density, base.transform), base.precision.log_det / 2

    def has_arrived(z: np.ndarray, values: np.ndarray) -> np.ndarray:
        points = whitened.transform.forward(z).points
        is_high = values + offset > base.value - settings.DEEPEST
        seen.append(points[:, is_high])
        heights.append(values[is_high] + offset)
        return survey.distance(points) < _radius(density.size)

    z = base.precision.whiten(starts - base.point[:, None])
    z, values = lbfgs(whitened, z, settings.CLIMB_STEPS, settings.ROUGHLY, has_arrived)
    return whitened.transform.forward(z).points, values + offset


def _radius(size: int) -> float:
    """Return the distance within which a point is among a mode's own typical draws."""
    return 1 + np.sqrt(size) / 2


def _add_modes(
    density: Density, survey: Survey, ends: np.ndarray, tops: np.ndarray, polish: Callable
) -> NoMode | None:
    """Polish the ends of climbs that a valley parts from every known mode, or that are higher."""
    repeats = 0
    for index in np.argsort(-tops):
        point, best = ends[:, index], max(mode.value for mode in survey.found)
        # A broad mode can be low and still heavy, and the climb may not have reached its top.
        if not tops[index] > best - settings.DEEPEST - density.size or repeats > settings.REPEATS:
            break
        is_higher = tops[index] > best + 1
        if not is_higher and _joined(density, survey.found, point):
            continue
        mode = polish(point)
        if isinstance(mode, NoMode):
            if density.log_density(mode.best[:, None])[0] > best - settings.NEGLIGIBLE:
                return mode
            repeats += 1
        elif (twin := _joined(density, survey.found, mode.point)) is None:
            survey.found.append(mode)
        else:
            repeats += 1
            if mode.value > twin.value + settings.ROUGHLY:
                survey.found = [mode if known is twin else known for known in survey.found]
    return None


def _joined(density: Density, modes: list[Mode], point: np.ndarray) -> Mode | None:
    """Return the nearest mode, unless a valley lies on the straight way there."""
    distances = [mode.distance(point[:, None])[0] for mode in modes]
    nearest = modes[np.argmin(distances)]
    if min(distances) < _radius(density.size):
        return nearest
    line = np.linspace(point, nearest.point, density.cost.affords(settings.INSTANT, 5, 17), axis=1)
    values = valid(density.log_density(line))
    rims = np.minimum(np.maximum.accumulate(values), np.maximum.accumulate(values[::-1])[::-1])
    return nearest if (values > rims - settings.VALLEY).all() else None
