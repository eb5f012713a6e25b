"""Hamiltonian Monte Carlo on many short chains at once, which adapt from each other.

The metric is nutpie's, the step follows Robbins and Monro's rule (Andrieu and Thoms, 2008), and a
trajectory is a quarter period of the widest principal component (Hoffman and Sountsov, 2022).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count as counter
from typing import Any, NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.diagnostics.accuracy import (
    autocorrelation_time,
    chain_diagnostics,
    shortfall,
)
from pymc_laplace.inference.diagnostics.weights import bridge_evidence
from pymc_laplace.inference.samplers.sample import Request, Sample, chain_sample
from pymc_laplace.inference.transforms.base import (
    TransformedDensity,
    squared_norm,
    standard_log_density,
)
from pymc_laplace.inference.transforms.metric import Metric, refit, widest
from pymc_laplace.inference.transforms.tails import fit_tail_transform


class Chains(NamedTuple):
    """Positions, one per column, with their log densities and gradients."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray


@dataclass(frozen=True)
class Kernel:
    """One Metropolis-corrected Hamiltonian move of every chain."""

    base: TransformedDensity
    metric: Metric
    step: float = 0.7
    duration: float = np.pi / 2

    @property
    def density(self) -> TransformedDensity:
        """The density in the metric's coordinates."""
        return self.base.after(self.metric)

    def __call__(self, chains: Chains, rng: np.random.Generator) -> tuple[Chains, dict]:
        """Return the chains after the move, and its statistics.

        With long steps, the standard normal part of the dynamics is a rotation, done exactly
        (Shahbaba and others, 2014), so that a nearly normal density needs one or two steps.
        """
        density, (z, values, gradients), count = self.density, chains, len(chains.values)
        # Rounding at random makes the cost vary smoothly with the step.
        steps = max(1, int(self.duration / self.step + rng.random()))
        step: Any = min(self.duration / steps, 1.5 * self.step)
        # Far out in a heavy tail, rotation and residual are large and opposite, and every move
        # fails. So plain leapfrog is used where the step is short enough for it anyway.
        turn = float(step * density.size**0.25 > settings.LEAPFROG_STEP)
        # Each chain has its own step, sometimes a short one, so that none sticks in a tight spot.
        step = step * rng.uniform(0.75, 1.25, count) / np.where(rng.random(count) < 1 / 16, 4, 1)
        cos, sin = np.cos(step), np.sin(step)
        momentum = rng.standard_normal(z.shape)
        energy = 0.5 * squared_norm(momentum) - values
        for done in range(steps + 1):
            momentum += (gradients + z if turn else gradients) * (
                step if 0 < done < steps else step / 2
            )
            if done == steps:
                break
            if turn:
                z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
            else:
                z = z + step * momentum
            values, gradients = (
                density.gradient(z) if done == steps - 1 else (values, density.force(z))
            )

        error = np.nan_to_num(0.5 * squared_norm(momentum) - values - energy, nan=np.inf)
        accepted = error < rng.exponential(size=count)
        # Crossing a hard boundary at an ordinary speed is no fault of the step size.
        reach = settings.TAIL_DISTANCE**2 * len(z) + 4 * squared_norm(chains.points)
        blocked = np.isinf(values) & (squared_norm(z) < reach)
        stats = {
            "acceptance_rate": np.exp(-np.maximum(error, 0)),
            "diverging": (error > settings.DIVERGENT_ENERGY) & ~blocked,
            "energy": np.where(accepted, energy + error, energy),
            "n_steps": np.full(count, steps),
            "step_size": step,
            "blocked": blocked,
        }
        moved = zip((z, values, gradients), chains, strict=True)
        return Chains(*(np.where(accepted, new, old) for new, old in moved)), stats

    def tuned(self, stats: dict, target: float, rate: float) -> "Kernel":
        """Move the step towards the target acceptance, and away from divergences."""
        acceptance = stats["acceptance_rate"].sum() / max(1, (~stats["blocked"]).sum())
        # At the most divergence allowed, this outweighs the highest acceptance.
        penalty = (
            2 * (1 - target) * min(1, stats["diverging"].mean() / settings.MOST_DIVERGENCE / 2)
        )
        step = self.step * np.exp(rate * (acceptance - target - penalty))
        return replace(self, step=min(step, self.duration))


def _replace_stragglers(chains: Chains, rng: np.random.Generator) -> Chains:
    """Put chains that are far below the rest, or outside the support, on top of others."""
    values = np.where(np.isfinite(chains.gradients).all(axis=0), chains.values, -np.inf)
    if not np.isfinite(values).any():
        return chains
    # A normal's log density has an sd of √(size / 2).
    floor = np.median(values[np.isfinite(values)]) - 4 * np.sqrt(len(chains.points) / 2)
    good = values > floor - settings.NEGLIGIBLE
    source = np.where(good, np.arange(len(good)), rng.choice(np.flatnonzero(good), len(good)))
    return Chains(*(array[..., source] for array in chains))


def _adapt(
    kernel: Kernel, chains: Chains, seen: list[Chains], blocked: float
) -> tuple[Kernel, Chains, float]:
    """Refit the metric and the duration to some states; also return how far the metric moved."""
    points, _, gradients = (np.hstack(parts) for parts in zip(*seen, strict=True))
    old, metric = kernel.metric, refit(kernel.metric, points, gradients)
    moved = metric.inverse(old.forward(points).points)
    chains = Chains(
        metric.inverse(old.forward(chains.points).points),
        chains.values + metric.log_det - old.log_det,
        metric.forward(moved[:, :1]).pullback(old.push(chains.gradients)),
    )
    # Where walls block many moves, shorter ones go further.
    duration = np.pi / 2 * min(widest(moved), settings.TAIL_DISTANCE / 2) * (1 - 0.7 * blocked)
    stretch, shift = np.log(moved.std(axis=1) / points.std(axis=1)), (moved - points).mean(axis=1)
    drift = np.quantile(np.abs([stretch, shift / 2]), 1 - 1 / max(50, len(points)), axis=1).max()
    return replace(kernel, metric=metric, duration=max(duration, kernel.step)), chains, drift


def _warm_up(
    density: TransformedDensity, centre: np.ndarray, request: Request
) -> tuple[Kernel, Chains]:
    """Start the chains, and adapt in short windows until their spread and height stop changing."""
    # Enough chains to hide Python's overhead, and no more, since each must be warmed up.
    (fewest, most), size, rng = settings.CHAINS, density.size, request.rng
    fewest *= 1 + (size <= settings.FEWEST_DRAWS)
    width = int(np.clip(4 * density.cost.call / density.cost.point, fewest, most)) // 8 * 8
    kernel = Kernel(density, Metric.unit(centre, dense=size <= 2 * width))
    z = rng.standard_normal((size, width))
    chains = _replace_stragglers(Chains(z, *kernel.density.gradient(z)), rng)
    target, noise, height = request.target_accept or settings.ACCEPTANCE, np.sqrt(2 / width), np.inf
    for window in range(settings.WINDOWS * np.isfinite(chains.values).all()):
        request.progress("warming up", window / settings.WINDOWS)
        seen: list[Chains] = []
        records = []
        while len(seen) < settings.FIRST_WINDOW + window // 2 and kernel.step > settings.NEARBY:
            # Until the metric is known, long trajectories would be wasted.
            short = replace(kernel, duration=min(kernel.duration, kernel.step * 2 ** (window + 3)))
            chains, stats = short(chains, rng)
            kernel = kernel.tuned(stats, target, rate=1.2 if window < 2 else 0.7)
            chains = _replace_stragglers(chains, rng) if window < 2 else chains
            if (stats["acceptance_rate"] + stats["blocked"]).mean() > settings.LIMIT:
                seen.append(chains)
                records.append((stats["acceptance_rate"].mean(), stats["blocked"].mean()))
        if len(seen) < 2:
            break
        (acceptance, blocked), values = np.mean(records, axis=0), np.array([c.values for c in seen])
        level, previous = values[1:].mean() - kernel.metric.log_det, height
        kernel, chains, drift = _adapt(kernel, chains, seen[1:], blocked)
        is_settled = drift < 1.5 * settings.BIAS + noise and acceptance + blocked > 2 * target - 1
        if is_settled and abs(level - previous) < 2 * noise * values.std():
            break
        height = level
    return kernel, chains


def hmc(
    density: TransformedDensity, shift: np.ndarray, tails: bool, request: Request
) -> Iterator[tuple[float, Sample | None]]:
    """Run ever longer, yielding the gradients a draw that are still needed, and the draws so far.

    None are needed once the draws meet the standard. With `tails`, power-law tails are looked for
    once the bulk is known.
    """
    kernel, chains = _warm_up(density, np.clip(np.nan_to_num(shift), -1, 1) / 2, request)
    if not np.isfinite(chains.values).all():
        yield np.inf, None
    if tails and (stretch := fit_tail_transform(kernel.density)):
        kernel, chains = _warm_up(kernel.density.after(stretch), 0 * shift, request)
    yield settings.MOST_GROWTH * kernel.duration / kernel.step, None

    count, width = request.count, len(chains.values)
    length, target = -(-count // width), request.target_accept or settings.ACCEPTANCE
    planned, run = length, _Run(length, request.first)
    for turn in counter():
        while len(run.divergences) < planned:
            request.progress("Hamiltonian moves", len(run.divergences) / planned)
            chains, stats = kernel(chains, request.rng)
            run.add(kernel, chains, stats)
            # Chains may reach tight spots only now. The adaptation dies away, so the limit holds.
            kernel = kernel.tuned(stats, target, rate=1 / (len(run.divergences) + 1))
        draws = run.draws()
        shares, r_hat = chain_diagnostics(draws["points"])
        factor = shortfall(shares)
        # Moves that are rejected in one region show first as divergences.
        if np.mean(run.divergences[planned // 2 :]) > settings.MOST_DIVERGENCE:
            factor = max(factor, settings.MOST_GROWTH)
        sample = chain_sample(draws, "hamiltonian moves", shares, r_hat, count)
        ratios = sample.stats.pop("ratio")
        if factor <= 1:
            proposals = density.cost.affords(settings.QUICK / 8, count // 16, count // 2)
            z = request.rng.standard_normal((density.size, proposals))
            at_proposals = kernel.density.log_density(z) - standard_log_density(z)
            ess = max(1, count / autocorrelation_time(draws["ratio"][None])[0])
            yield 0, sample._replace(evidence=bridge_evidence(ratios, at_proposals, ess))
        yield planned * factor / length * kernel.duration / kernel.step, sample
        # A run that is far from enough serves better as one more window of adaptation.
        if factor >= settings.MOST_GROWTH and turn < settings.ROUNDS:
            kernel, chains, _ = _adapt(kernel, chains, run.states[1:], stats["blocked"].mean())
            planned, run = int(1.5 * planned), _Run(length, request.first)
        else:
            planned = int(planned * np.clip(1.3 * factor, 1.25, settings.MOST_GROWTH)) + 1


class _Run:
    """The moves since the last adaptation, thinned so that memory stays bounded."""

    def __init__(self, length: int, first: int) -> None:
        self._length, self._first, self._thin = length, first, 1
        self._kept: list[dict[str, np.ndarray]] = []
        self.states: list[Chains] = []
        self.divergences: list[float] = []
        self._thin_states = 1

    def add(self, kernel: Kernel, chains: Chains, stats: dict) -> None:
        self.divergences.append(stats["diverging"].mean())
        moves = len(self.divergences)
        if moves % self._thin_states == 0:
            self.states.append(chains)
            if len(self.states) > max(
                4,
                min(2 * settings.FEWEST_DRAWS, settings.IN_MEMORY // len(chains.points))
                // len(chains.values),
            ):
                self.states, self._thin_states = self.states[1::2], 2 * self._thin_states
        if moves % self._thin:
            return
        mapped = kernel.density.transform.forward(chains.points)
        record = {key: value for key, value in stats.items() if key != "blocked"}
        record["points"], record["lp"] = (
            mapped.points[self._first :].copy(),
            chains.values - mapped.log_jacobian,
        )
        self._kept.append(record | {"ratio": chains.values - standard_log_density(chains.points)})
        if len(self._kept) >= 3 * self._length:
            self._kept, self._thin = self._kept[1::2], 2 * self._thin

    def draws(self) -> dict[str, np.ndarray]:
        """Return evenly spaced records, with the axes (time, chain) last."""
        # Chains that needed extending are slow, and their first moves remember the start.
        burn = min(len(self._kept) // 6, len(self._kept) - self._length)
        times = np.linspace(burn, len(self._kept) - 1, self._length).round().astype(int)
        return {
            key: np.stack([self._kept[t][key] for t in times], axis=-2) for key in self._kept[0]
        }
