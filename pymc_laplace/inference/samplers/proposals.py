"""Where a mixture starts, and how its hyperparameters are lifted to whole points."""

from typing import Any

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, valid
from pymc_laplace.inference.diagnostics.gaussian_error import GaussianError
from pymc_laplace.inference.optimize.locate import Located
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import local_root
from pymc_laplace.inference.samplers.mixture import Component, Lift, weigh
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample
from pymc_laplace.inference.transforms.base import (
    TransformedDensity,
    in_pieces,
    standard_log_density,
)


def weigh_from(
    located: Located,
    error: GaussianError,
    request: Request,
    local: bool,
    density: Density,
    lift: Lift,
    budget: float,
) -> Sample | Failure:
    """Run a mixture from what exploration found, for at most `budget` proposals a draw."""

    def bounded(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, whole = lift(points)
        return values + located.survey.bounds(points)[0], whole

    start = _components(located, density, error, request.count)
    most = request.count * budget + sum(draws for _, draws in start)
    return weigh(density, bounded, start, most, local, request)


def _components(
    located: Located, density: Density, error: GaussianError, count: int
) -> list[tuple[Component, int]]:
    """Return components, and their draws, at the modes, at the outliers and over the prior."""
    modes, size, prior = located.survey.modes, density.size, located.prior
    draws = max(settings.COMPONENT_DRAWS // len(modes), settings.COMPONENT_DRAWS // 5)
    found = [(Component(mode.point, mode.precision.root), draws) for mode in modes]
    if len(modes) == 1 and size == len(error.shift):
        shift = np.nan_to_num(error.shift)
        found[0][0].centre = modes[0].transform.apply(
            shift[:, None] / max(1, np.linalg.norm(shift) / 2)
        )[:, 0]
    if not prior.size or size > 2 * settings.COVERED_SIZE:
        return found
    outliers = located.survey.outliers()
    if outliers.size:
        # Where only some coordinates can stray, this is broad in those and narrow in the rest.
        strays = Component(modes[0].point, modes[0].precision.root).whiten(outliers)
        strays -= (middle := strays.mean(axis=1, keepdims=True))
        root = np.linalg.cholesky(np.eye(size) + strays @ strays.T / strays.shape[1])
        cloud = Component(modes[0].transform.apply(middle)[:, 0], modes[0].precision.root @ root)
        found.append((cloud, density.cost.affords(settings.INSTANT, count // 40, count)))
    while outliers.size and len(found) < len(modes) + max(settings.REPEATS, size):
        point = outliers[:, 0]
        nearest = min(modes, key=lambda mode: mode.distance(point[:, None])[0])
        component = Component(point, local_root(density, point, nearest.precision.root))
        found.append((component, settings.COMPONENT_DRAWS // 5))
        outliers = outliers[:, np.abs(component.whiten(outliers)).max(axis=0) > settings.FAR]
    # A component as broad as the prior, with heavier tails, bounds the weights (Hesterberg, 1995).
    low, middle, high = np.quantile(prior, [0.16, 0.5, 0.84], axis=1)
    broad = Component(middle, np.diag((high - low) / 2 + modes[0].precision.sd), nu=3)
    return [*found, (broad, density.cost.affords(settings.INSTANT, count // 40, count // 4))]


def rough_draws(
    located: Located, density: TransformedDensity, rng: np.random.Generator
) -> np.ndarray:
    """Return points around each mode, inside the support, for chains to start from."""
    size, modes = density.size, located.survey.modes
    z = (
        rng.standard_normal((size, max(settings.CHAINS[0], min(settings.FEWEST_DRAWS, 20 * size))))
        / 2
    )
    if isinstance(located.outer, Marginal):
        points = density.transform.apply(z)
        if len(modes) > 1:
            centres = located.outer.conditionals(np.stack([m.point for m in modes], axis=1)).points
            points += (centres - centres[:, :1])[:, np.arange(z.shape[1]) % len(modes)]
    else:
        parts = np.array_split(z, len(modes), axis=1)
        points = np.hstack([m.transform.apply(part) for m, part in zip(modes, parts, strict=True)])
    inside = np.isfinite(located.joint.log_density(points))
    return points[:, inside] if inside.any() else density.transform.apply(0 * z)


def exact_lift(marginal: Marginal, rng: np.random.Generator, outer: np.ndarray) -> tuple:
    """Draw the block from its own normal approximation at each point."""
    size = marginal.block.size

    def lift(stacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = stacked[:size]
        points, values, factors = marginal.conditionals(stacked[size:])
        points[:size] += factors.colour(z)
        weights = marginal.joint.log_density(points) - standard_log_density(z) - factors.log_det / 2
        return np.where(np.isfinite(values), weights, -np.inf), points

    z = rng.standard_normal((size, outer.shape[1]))
    return tuple(marginal.in_pieces(lift, np.vstack([z, outer])))


def block_variance(located: Located, rng: np.random.Generator) -> float:
    """Return the variance of the log weights that correct the block's normal, at the mode."""
    marginal, point = located.outer, located.survey.modes[0].point
    assert isinstance(marginal, Marginal)
    centre, _, factors = marginal.conditionals(point[:, None])
    z = rng.standard_normal((marginal.block.size, settings.CHAINS[0]))
    points = np.repeat(centre, z.shape[1], axis=1)
    points[: len(z)] += factors.colour(z)
    log_weights = marginal.joint.log_density(points) - standard_log_density(z)
    return float(log_weights.var())


class Interpolated(Density):
    """The hyperparameters' marginal as a transport sees it, with the block at its centre."""

    def __init__(
        self, located: Located, transport: Any, error: GaussianError, rng: np.random.Generator
    ) -> None:
        self._located, self._rng, self._joint = (
            located,
            rng,
            TransformedDensity(located.joint, transport),
        )
        self.size, self.cost = located.outer.size, self._joint.cost
        self._shift = np.nan_to_num(error.shift[: -self.size, None]).clip(-0.5, 0.5)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        z = np.zeros((len(self._shift), points.shape[1]))
        return self._joint.log_density(np.vstack([z, points])) - standard_log_density(z)

    def lift(self, outer: np.ndarray) -> tuple:
        """Draw the block at each point; return the log densities and the whole points."""

        def lift(stacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points, log_jacobian, _ = self._joint.transform.forward(stacked)
            return valid(self._joint.density.log_density(points) + log_jacobian), points

        z = self._rng.standard_normal((len(self._shift), outer.shape[1]))
        values, points = in_pieces(lift, np.vstack([z + self._shift, outer]), self.cost)
        return values - standard_log_density(z), points

    def holds(self) -> bool:
        """Tell whether it agrees with the marginal wherever that is known or likely to be high."""
        marginal, survey = self._located.outer, self._located.survey
        if len(survey.modes) > 1:
            return False
        mode, (points, falls) = survey.modes[0], survey.visited(settings.NEGLIGIBLE + self.size)
        around = mode.transform.apply(
            1.5 * self._rng.standard_normal((self.size, settings.CHAINS[0]))
        )
        points = np.hstack([points, around])
        exact = np.r_[mode.value - falls, marginal.log_density(around)]
        matters = exact > mode.value - settings.NEGLIGIBLE - self.size / 2
        return bool((np.abs(self.log_density(points) - exact)[matters] < settings.VALLEY).all())
