"""Importance sampling from a mixture of Student-t's that grows where the weights say it must.

New components go to the heaviest points, scaled by the curvature there (Raftery and Bao, 2010), or
to the weighted moments. Every draw is weighted against the whole mixture (Owen and Zhou, 2000).
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import gammaln

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, valid
from pymc_laplace.inference.diagnostics.accuracy import shortfall
from pymc_laplace.inference.diagnostics.weights import (
    effective_size,
    importance_evidence,
    normalised,
    pareto_k,
)
from pymc_laplace.inference.optimize.newton import local_root
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample
from pymc_laplace.inference.transforms.base import squared_norm

#: From points of the mixture to the log densities that weigh them, and the whole points that they
#: stand for, as when a block is drawn given its hyperparameters.
type Lift = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass
class Component:
    """A multivariate Student-t with the scale matrix `root @ root.T`."""

    centre: np.ndarray
    root: np.ndarray
    nu: float = 0

    def __post_init__(self) -> None:
        size = len(self.centre)
        # In many dimensions a heavy tail spreads draws over radii that the posterior never visits.
        self.nu = nu = self.nu or max(settings.COMPONENT_NU, 1.5 * size)
        self._inverse = np.linalg.inv(self.root)
        self._level = gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)
        self._level -= np.linalg.slogdet(self.root)[1]

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Return the points' standard coordinates."""
        return self._inverse @ (points - self.centre[:, None])

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return so many draws."""
        z = rng.standard_normal((len(self.centre), count))
        return self.centre[:, None] + self.root @ z * np.sqrt(
            self.nu / rng.chisquare(self.nu, count)
        )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        squares = squared_norm(self.whiten(points))
        return self._level - (self.nu + len(points)) / 2 * np.log1p(squares / self.nu)

    def matched(self, points: np.ndarray, weights: np.ndarray) -> "Component":
        """Move to the weighted moments, as far as so many effective draws can tell."""
        weights = np.minimum(weights / weights.sum(), len(weights) ** -0.5)  # Ionides (2008)
        z, weights = self.whiten(points), weights / weights.sum()
        mean, unit = z @ weights, np.eye(len(z))
        # A scale between the covariance and the t with that covariance keeps the tails covered.
        change = (z - mean[:, None]) * weights @ (z - mean[:, None]).T * (1 - 1 / self.nu) - unit
        noise = len(z) * (len(z) + 1) * (weights @ weights)
        trust = np.clip(1 - noise / (change**2).sum(), 0, 1 - settings.LIMIT / 2)
        root = self.root @ np.linalg.cholesky(unit + trust * change)
        return Component(self.centre + self.root @ mean, root)


class _Pool:
    """The draws so far, and every component's density at each over that of its own component."""

    def __init__(self, size: int, lift: Lift, request: Request) -> None:
        self._lift, self._request = lift, request
        self.components: list[Component] = []
        self.counts, self.ratios = np.zeros(0), np.zeros((0, 0))
        self.points, self._own, self._values = np.zeros((size, 0)), np.zeros(0), np.zeros(0)
        self.whole: list[np.ndarray] = []

    def _ratios(
        self, components: list[Component], points: np.ndarray, own: np.ndarray
    ) -> np.ndarray:
        logs = np.stack([component.log_density(points) for component in components])
        return np.exp(np.minimum(logs - own, 100))

    def offer(self, component: Component) -> None:
        self.components.append(component)
        self.counts = np.r_[self.counts, 0]
        self.ratios = np.vstack([self.ratios, self._ratios([component], self.points, self._own)])

    def draw(self, counts: np.ndarray) -> None:
        # A component that was offered and never used would only slow the later rounds.
        used = self.counts + counts > 0
        self.components = list(compress(self.components, used))
        self.counts, self.ratios, counts = self.counts[used], self.ratios[used], counts[used]
        chosen = [
            (c, int(count)) for c, count in zip(self.components, counts, strict=True) if count
        ]
        parts = [component.draw(count, self._request.rng) for component, count in chosen]
        own = np.concatenate([c.log_density(x) for (c, _), x in zip(chosen, parts, strict=True)])
        values, whole = self._lift(points := np.hstack(parts))
        self.whole.append(whole[self._request.first :])
        self.ratios = np.hstack([self.ratios, self._ratios(self.components, points, own)])
        self.points, self.counts = np.hstack([self.points, points]), self.counts + counts
        self._own, self._values = np.r_[self._own, own], np.r_[self._values, valid(values)]

    @property
    def log_weights(self) -> np.ndarray:
        return self._values - self._own - np.log(self.counts / self.counts.sum() @ self.ratios)

    def allocate(self, squares: np.ndarray, count: int, parts: int) -> np.ndarray:
        """Give each part of the new draws to the component that lowers a variance most."""
        counts, mixture = np.zeros(len(self.counts), int), self.counts @ self.ratios
        # Points taken in proportion to their part in the variance stand in for all.
        marks = (np.arange(settings.FEWEST_DRAWS) + 0.5) / settings.FEWEST_DRAWS * squares.sum()
        taken = np.searchsorted(np.cumsum(squares), marks)
        ratios, mixture = self.ratios[:, taken], mixture[taken]
        terms = mixture
        for _ in range(parts):
            best = np.argmin(1 / (mixture + count // parts * ratios) @ terms)
            counts[best] += count // parts
            mixture = mixture + count // parts * ratios[best]
        return counts


def _remoteness(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Return one plus each point's largest squared z-score, capped where no draw would reach."""
    centred = points - (points @ weights)[:, None]
    squares = centred * centred
    scores = (squares / (squares @ weights + np.finfo(float).tiny)[:, None]).max(axis=0)
    order = np.argsort(-scores)
    cap = scores[order[np.searchsorted(np.cumsum(weights[order]), settings.LIMIT / count)]]
    return 1 + np.minimum(scores, cap)


def weigh(
    density: Density,
    lift: Lift,
    start: list[tuple[Component, int]],
    budget: float,
    local: bool,
    request: Request,
) -> Sample | Failure:
    """Draw until the weights meet the standard, or would take over `budget` points to.

    Components are put at outlying weights only if `local`, which is for few dimensions.
    """
    count, pool = request.count, _Pool(density.size, lift, request)
    for component, _ in start:
        pool.offer(component)
    pool.draw(np.array([draws for _, draws in start]))
    heaviest: list[int] = []
    for turn in range(settings.SEARCHES):
        weights, used = normalised(pool.log_weights), len(pool.log_weights)
        if not np.isfinite(weights).all():
            return Failure("no proposal had any density")
        remoteness = _remoteness(pool.points, weights, count)
        products = weights * remoteness / (weights @ remoteness)
        ess = effective_size(weights)
        # An effective size under the number of draws would leave many of them repeats.
        shares = np.repeat([ess / count, effective_size(products) / count], density.size)
        factor = max(shortfall(shares), count / ess * (density.cost.of(count) < 4 * settings.QUICK))
        top = products.max() ** 2 / (products @ products)
        # Weights as level as these are bounded, whatever shape their largest few suggest.
        is_tame = top < settings.OUTLIER_SHARE / 4 or pareto_k(products) < settings.MOST_PARETO_K
        if factor <= 1 and top < settings.OUTLIER_SHARE and is_tame:
            return _resample(pool, weights, remoteness, request)
        # Early rounds are allowed for what adaptation is yet to gain.
        hope = 1 + (settings.ROUNDS if local else 1) * 2.0 ** (2 - turn / (2 if local else 1))
        if used > budget or used * factor > budget * hope * (budget / used if local else 1):
            break
        # A weight that components cannot dilute is large for some other reason than its place.
        heaviest.append(int(np.argmax(products)) if top > settings.OUTLIER_SHARE else -turn - 1)
        if heaviest.count(heaviest[-1]) > settings.REPEATS:
            break
        request.progress("importance sampling", 1 / max(factor, 1))

        squares = weights**2 + products**2
        outlying = top > settings.OUTLIER_SHARE or not is_tame
        if local and outlying:
            _offer_local(pool, density, squares)
        if turn < settings.ROUNDS or not outlying:
            responsibilities = pool.counts[:, None] * pool.ratios / (pool.counts @ pool.ratios)
            for component, share in zip(pool.components[:], responsibilities, strict=True):
                own = weights * share
                if own.sum() > 2 * settings.LIMIT and effective_size(own) > 2 * density.size:
                    pool.offer(component.matched(pool.points, own))
        more = 1.05 * used * (factor - 1) / (2 if ess < used / 2 else 1)
        most = max(2 * settings.COMPONENT_DRAWS, used * (0.25 if outlying else 4))
        more = np.clip(more, settings.COMPONENT_DRAWS * (0.5 + outlying / 2), most)
        pool.draw(pool.allocate(squares, int(more), 5))
    return Failure("the importance weights stay uneven")


def _offer_local(pool: _Pool, density: Density, squares: np.ndarray) -> None:
    """Offer components at the few heaviest points that do not lie under each other's."""
    mixture, squares = pool.counts @ pool.ratios, squares.copy()
    floor = settings.OUTLIER_SHARE / 4 * squares.sum()
    for _ in range(3):
        at = np.argmax(squares)
        point, parent = pool.points[:, at], pool.components[np.argmax(pool.ratios[:, at])]
        pool.offer(Component(point, local_root(density, point, parent.root)))
        squares *= (mixture / (mixture + settings.COMPONENT_DRAWS * pool.ratios[-1])) ** 2
        if squares.max() < floor:
            break


def _resample(pool: _Pool, weights: np.ndarray, remoteness: np.ndarray, request: Request) -> Sample:
    """Resample systematically by remoteness, which keeps the tails' share exact."""
    count, rng, order = request.count, request.rng, np.argsort(remoteness)
    marks = (rng.random() + np.arange(count)) / count * weights.sum()
    chosen = order[np.searchsorted(np.cumsum(weights[order]), marks).clip(max=len(order) - 1)]
    # Repeats stay side by side, where ArviZ's effective sample size sees them.
    repeats, shuffle = np.bincount(chosen, minlength=len(order)), rng.permutation(len(order))
    points = np.hstack(pool.whole)[:, np.repeat(shuffle, repeats[shuffle])]
    evidence = importance_evidence(pool.log_weights)
    ess = min(effective_size(repeats), effective_size(weights))
    return Sample(points, "importance sampling", ess, evidence, pareto_k(weights))
