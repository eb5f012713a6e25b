"""Move many short chains at once until their draws are converged and nearly independent."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_laplace.errors import LaplaceError
from pymc_laplace.inference.convergence import effective_shares, effective_size, shortfall
from pymc_laplace.inference.frames import Affine, Warped, standard_log_density
from pymc_laplace.inference.hamiltonian import Move, Walkers, move
from pymc_laplace.inference.sample import Progress, Sample
from pymc_laplace.inference.target import Target
from pymc_laplace.inference.weights import bridge_evidence

_ACCEPTANCE = 0.8
_MOST_STEPS = 100
# The budget in gradients per draw, about what NUTS spends on a badly conditioned posterior.
_BUDGET = 600
# When the budget ends, the share of the draws that must be effective, and that may diverge.
_LEAST_ESS, _MOST_DIVERGENCE = 0.25, 0.02
_WINDOW, _MOST_WINDOWS = 3, 14
# At the usual acceptance, so many rejections in a row are no accident.
_STUCK = 7


@dataclass
class _Chains:
    """Walkers on a target, seen through the metric learnt so far."""

    target: Target
    metric: Affine
    walkers: Walkers
    rng: np.random.Generator
    step: float = 0.7
    duration: float = np.pi / 2
    gradients: int = 0
    #: How many moves in a row each walker has rejected.
    idle: Any = 0

    def advance(self) -> Move:
        # Rounding at random makes the cost vary smoothly with the step.
        steps = int(np.clip(self.duration / self.step + self.rng.random(), 1, _MOST_STEPS))
        duration = min(self.duration, 1.5 * steps * self.step)
        warped = Warped(self.target, self.metric)
        before = self.walkers.values
        self.walkers, record = move(warped, self.walkers, duration, steps, self.rng)
        self.idle = np.where(self.walkers.values == before, self.idle + 1, 0)
        self.gradients += steps * len(self.walkers.values)
        return record

    def free_the_stuck(self, shortest: float) -> None:
        """Shorten the step for tight spots that the warm-up did not reach.

        It only ever shrinks, and only so far, so the chains keep their limit.
        """
        self.step = max(shortest, self.step * (1 - min(0.1, 3 * np.mean(self.idle >= _STUCK))))

    def tune_step(self, record: Move, rate: float) -> None:
        surplus = record.acceptance - _ACCEPTANCE - min(0.4, 15 * record.divergence)
        self.step = float(np.clip(self.step * np.exp(rate * surplus), 1e-4, self.duration))


def _replace_stragglers(walkers: Walkers, rng: np.random.Generator) -> Walkers:
    """Put walkers that are far below the rest, or outside the support, on top of others."""
    values = np.where(np.isfinite(walkers.gradients).all(axis=0), walkers.values, -np.inf)
    if not np.isfinite(values).any():
        raise LaplaceError("The density is zero all around the mode. Check the model's bounds.")
    middle = np.median(values[np.isfinite(values)])
    good = values > middle - 6 - 4 * np.sqrt(len(walkers.points) / 2)
    source = np.where(good, np.arange(len(good)), rng.choice(np.flatnonzero(good), len(good)))
    return Walkers(*(array[..., source] for array in walkers))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-30) ** exponent @ vectors.T


def _fit_metric(points: np.ndarray, gradients: np.ndarray, dense: bool) -> Affine:
    """Fit a normal to draws and gradients together, which takes far fewer draws than a covariance.

    Its covariance S solves S Cov(gradient) S = Cov(draw), and is exact for a normal target.
    """
    size, count = points.shape
    prior = 0.02 + 0.1 * size / count if dense else 0.05
    if dense:
        spread, steep = (
            np.atleast_2d(np.cov(a)) + prior * np.eye(size) for a in (points, gradients)
        )
        half = _power(spread, 0.5)
        root = _power(half @ _power(half @ steep @ half, -0.5) @ half, 0.5)
        pull = root @ root @ gradients.mean(axis=1)
    else:
        root = ((points.var(axis=1) + prior) / (gradients.var(axis=1) + prior)) ** 0.25
        pull = root**2 * gradients.mean(axis=1)
    return Affine(points.mean(axis=1) + np.clip(pull, -0.5, 0.5), root)


def _warm_up(chains: _Chains, progress: Progress) -> None:
    """Adapt the metric and the step until the walkers' spread and height stop changing."""
    dense, height = chains.metric.root.ndim == 2, np.inf
    for window in range(_MOST_WINDOWS):
        progress("warming up", window / _MOST_WINDOWS)
        seen, records = [], []
        for _ in range(_WINDOW + window // 2):
            records.append(chains.advance())
            chains.tune_step(records[-1], rate=1.2 if window < 2 else 0.7)
            seen.append(chains.walkers)
            if window < 2:
                chains.walkers = _replace_stragglers(chains.walkers, chains.rng)
        points, values, gradients = (np.hstack(parts) for parts in zip(*seen[1:], strict=True))
        change = _fit_metric(points, gradients, dense)
        inverse = np.linalg.inv(change.root) if dense else 1 / change.root
        back = Affine(np.zeros(len(points)), inverse)

        placed = back.place(chains.walkers.points - change.centre[:, None])
        gradients = change.place(placed.points).pull(chains.walkers.gradients)
        level = values.mean() - chains.metric.place(points[:, :1]).log_jacobian
        chains.walkers = Walkers(
            placed.points, chains.walkers.values - placed.log_jacobian, gradients
        )
        chains.metric = chains.metric.after(change)
        # Where the metric is narrower than the posterior, a quarter turn is too short.
        widths = back.place(points).points.std(axis=1)
        reach = np.quantile(widths, 0.9) * (1 - 0.7 * np.mean([r.blocked for r in records]))
        chains.duration = np.pi / 2 * float(np.clip(reach, 0.2, 4))

        noise = np.sqrt(2 / len(chains.walkers.values))
        stretch = np.abs(np.log(change.root.diagonal() if dense else change.root))
        drift = max(np.quantile(stretch, 0.98), np.quantile(np.abs(change.centre), 0.98) / 2)
        moving = np.mean([record.acceptance for record in records]) > 0.6
        if moving and drift < 0.06 + noise and abs(level - height) < 2 * noise * values.std():
            return
        height = level


def hamiltonian_sample(
    target: Warped, shift: np.ndarray, count: int, rng: np.random.Generator, progress: Progress
) -> Sample:
    """Draw in the coordinates behind the frame, or raise `LaplaceError` when the budget ends."""
    # Enough walkers to hide Python's overhead, and no more, since each must be warmed up.
    width = int(np.clip(4e6 / (target.cost + 20 * target.size), 64, 250))
    width = 32 if target.size > 1000 else width
    length = -(-count // width)
    root = np.eye(target.size) if target.size <= 2.5 * width else np.ones(target.size)
    metric = Affine(np.clip(shift, -1, 1) / 2, root)
    z = rng.normal(size=(target.size, width))
    walkers = _replace_stragglers(Walkers(z, *Warped(target, metric).gradient(z)), rng)
    chains = _Chains(target, metric, walkers, rng)
    _warm_up(chains, progress)

    # Cheap targets are held to nearly independent draws, costly ones to well above what NUTS gives.
    goal = 0.75 if target.cost < 5000 else 0.6
    kept: list[tuple[np.ndarray, np.ndarray]] = []
    divergences: list[float] = []
    planned, thin, shortest = length, 1, chains.step / 8
    while True:
        while (moves := len(divergences)) < planned and (
            chains.gradients < _BUDGET * count or moves < length
        ):
            progress("Hamiltonian moves", moves / planned)
            divergences.append(chains.advance().divergence)
            chains.free_the_stuck(shortest)
            if len(divergences) % thin == 0:
                kept.append(chains.walkers[:2])
            if len(kept) >= 4 * length:
                kept, thin = kept[1::2], 2 * thin
        times = np.linspace(len(kept) - 1, 0, length, endpoint=len(kept) == length).round()
        z = np.stack([kept[int(time)][0] for time in times[::-1]], axis=1)
        values = np.stack([kept[int(time)][1] for time in times[::-1]])
        points = chains.metric.place(z.reshape(target.size, -1)).points
        points = target.frame.place_all(points).reshape(z.shape)
        shares = effective_shares(points)
        factor = shortfall(shares, goal, patient=target.cost < 5000 and moves < 6 * length)
        factor = max(factor, _LEAST_ESS / max(shares.min(), 1e-9))
        if factor <= 1 or chains.gradients >= _BUDGET * count:
            break
        planned = int(moves * np.clip(1.2 * factor, 1.25, 3)) + 1

    divergence = np.mean(divergences[moves // 2 :])
    if not shares.min() >= _LEAST_ESS or divergence > _MOST_DIVERGENCE:
        raise LaplaceError(
            f"The posterior is too far from normal to correct: after {chains.gradients:,} "
            f"gradients, {count:,} draws are worth {shares.min() * count:.0f} independent ones "
            f"and {divergence:.1%} of the moves diverged. Look for a funnel, a ridge or a "
            "tail that the priors leave open, and tighten or reparameterise it; or use pm.sample."
        )
    proposals = rng.normal(size=(target.size, 500 if target.expensive else count // 2))
    evidence = bridge_evidence(
        values.ravel() - standard_log_density(z.reshape(target.size, -1)),
        Warped(target, chains.metric).density(proposals) - standard_log_density(proposals),
        float(effective_size(values[None])[0]),
    )
    # Walker after walker, so that ArviZ sees what autocorrelation is left.
    points = points.swapaxes(1, 2).reshape(target.size, -1)[:, :count]
    return Sample(points, "hamiltonian moves", shares[0].min() * count, np.nan, evidence)
