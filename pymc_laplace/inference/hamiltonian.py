"""One Metropolis-corrected Hamiltonian move for a batch of walkers on a whitened target."""

from typing import NamedTuple

import numpy as np

from pymc_laplace.inference.frames import squared_norm
from pymc_laplace.inference.target import Target

_DIVERGENT_ENERGY = 100.0
# Times the fourth root of the dimension, the longest step at which leapfrog suits a normal.
_LEAPFROG_STEP = 1.3


class Walkers(NamedTuple):
    """Positions, one per column, with their log densities and gradients."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray


class Move(NamedTuple):
    """How a move went, averaged over the walkers that did not leave the support."""

    acceptance: float
    divergence: float
    blocked: float


def move(
    target: Target, walkers: Walkers, duration: float, steps: int, rng: np.random.Generator
) -> tuple[Walkers, Move]:
    """Follow the dynamics for about `duration` and accept or reject the end point.

    With long steps, the standard normal part of the dynamics is a rotation, done exactly; only
    the residual force is discretised. A nearly normal target thus gives an independent draw in a
    quarter turn of one or two steps, in any dimension.
    """
    count = walkers.points.shape[1]
    # Each walker has its own step, now and then a short one, so that none sticks in a tight spot.
    jitter = rng.uniform(0.75, 1.25, count)
    step = duration / steps * jitter * np.where(rng.random(count) < 0.06, 0.25, 1)
    # Far out in a heavy tail, rotation and residual are large and opposite, and every move fails.
    # So plain leapfrog steps are taken where the step is short enough for them anyway.
    rotate = duration / steps * target.size**0.25 > _LEAPFROG_STEP
    cos, sin = np.cos(step), np.sin(step)

    def drift(z: np.ndarray, momentum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if rotate:
            return cos * z + sin * momentum, cos * momentum - sin * z
        return z + step * momentum, momentum

    def residual(force: np.ndarray, z: np.ndarray) -> np.ndarray:
        return force + z if rotate else force

    z, gradients = walkers.points, walkers.gradients
    momentum = rng.normal(size=z.shape)
    energy = 0.5 * squared_norm(momentum) - walkers.values
    momentum += step / 2 * residual(gradients, z)
    for _ in range(steps - 1):
        z, momentum = drift(z, momentum)
        momentum += step * residual(target.force(z), z)
    z, momentum = drift(z, momentum)
    values, gradients = target.gradient(z)
    momentum += step / 2 * residual(gradients, z)

    error = np.nan_to_num(0.5 * squared_norm(momentum) - values - energy, nan=np.inf)
    accepted = error < rng.exponential(size=count)
    # Crossing a hard boundary at an ordinary speed is no fault of the step size.
    blocked = np.isinf(values) & (squared_norm(z) < 100 * len(z) + 4 * squared_norm(walkers.points))
    free = error[~blocked] if not blocked.all() else np.zeros(1)
    record = Move(
        float(np.exp(-np.maximum(free, 0)).mean()),
        float((free > _DIVERGENT_ENERGY).mean()),
        float(blocked.mean()),
    )
    moved = zip((z, values, gradients), walkers, strict=True)
    return Walkers(*(np.where(accepted, new, old) for new, old in moved)), record
