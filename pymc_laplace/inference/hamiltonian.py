"""One Metropolis-corrected Hamiltonian move for a batch of walkers on a whitened target."""

from typing import NamedTuple

import numpy as np

from pymc_laplace.inference.frames import squared_norm
from pymc_laplace.inference.target import Target

_DIVERGENT_ENERGY = 100.0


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

    The standard normal part of the dynamics is a rotation, done exactly; only the residual
    force is discretised. A nearly normal target thus gives an independent draw in a quarter
    turn of one or two steps, in any dimension.
    """
    count = walkers.points.shape[1]
    # Each walker has its own step, now and then a short one, so that none sticks in a tight spot.
    jitter = rng.uniform(0.75, 1.25, count)
    step = duration / steps * jitter * np.where(rng.random(count) < 0.06, 0.25, 1)
    cos, sin = np.cos(step), np.sin(step)

    z, gradients = walkers.points, walkers.gradients
    momentum = rng.normal(size=z.shape)
    energy = 0.5 * squared_norm(momentum) - walkers.values
    momentum += step / 2 * (gradients + z)
    for _ in range(steps - 1):
        z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
        momentum += step * (target.force(z) + z)
    z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
    values, gradients = target.gradient(z)
    momentum += step / 2 * (gradients + z)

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
