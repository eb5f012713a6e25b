"""Integrate a block out by a Laplace approximation (Tierney and Kadane, 1986), in batches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import (
    Block,
    Cost,
    Density,
    Expansion,
    second_differences,
    valid,
)
from pymc_laplace.inference.linalg.sparse import Elimination, Factors
from pymc_laplace.inference.transforms.base import in_pieces


class Conditionals(NamedTuple):
    """The block's normal approximation at each of some hyperparameters."""

    #: The whole point: the block's mode, then the hyperparameters.
    points: np.ndarray
    #: The log marginal density; -inf where the block has no mode.
    values: np.ndarray
    factors: Factors


class Marginal(Density):
    """The density of the hyperparameters, which are the coordinates after a block.

    Parameters
    ----------
    joint, block
        The density, and its leading coordinates.
    start
        A point of the joint density, where inner searches begin.
    scale
        The hyperparameters' spread under the prior, which sets the first differences' steps.
    """

    def __init__(self, joint: Density, block: Block, start: np.ndarray, scale: np.ndarray) -> None:
        self.joint, self.block, self.size = joint, block, joint.size - block.size
        self.plan = Elimination(block.size, block.entries)
        # An inner search takes about three curvatures.
        self.cost = Cost(3 * block.cost.call, 3 * (block.cost.point + self.plan.cost))
        self._reuses = int(
            np.clip(self.cost.point / 10 / (joint.cost.point + self.plan.stored), 1, 8)
        )
        # These follow the last expansion. They change how soon a search ends, not where.
        self._centre, self._steps = start, settings.MARGINAL_STEP * scale / 10
        self._slopes = np.zeros((block.size, self.size))
        self._guide: Factors | None = None
        self._start, self._top = start, -np.inf

    def _factor(self, entries: np.ndarray, damping: np.ndarray | float = 0.0) -> Factors:
        return Factors(self.plan, entries, self.block.low_rank, damping)

    def _whole(self, outer: np.ndarray) -> np.ndarray:
        """Predict the block's mode along the last expansion's tangent, for a few sd."""
        size, centre = self.block.size, self._centre[:, None]
        move = outer - centre[size:]
        distance = np.abs(move / self._steps[:, None]).max(axis=0) * settings.MARGINAL_STEP
        move *= np.minimum(1, settings.MOST_GROWTH / (distance + settings.ROUNDING))
        return np.vstack([centre[:size] + self._slopes @ move, outer])

    def _log_mass(self, values: np.ndarray, gain: np.ndarray, factors: Factors) -> np.ndarray:
        return valid(values + (gain + self.block.size * np.log(2 * np.pi) - factors.log_det) / 2)

    def conditionals(
        self, outer: np.ndarray, tolerance: float = settings.ROUGHLY, may_be_rough: bool = False
    ) -> Conditionals:
        """Find the block's mode at each point by damped Newton steps, to `tolerance` sd."""
        size, points, batch = self.block.size, self._whole(outer), outer.shape[1]
        entries = np.empty((len(self.block.entries[0]), batch))
        if self._guide:
            # Far from the last expansion, its tangent can be a worse guess than the very start.
            afresh = np.vstack([np.repeat(self._start[:size, None], batch, axis=1), outer])
            values, slopes = self.block.gradient(np.hstack([points, afresh]))
            is_near = values[:batch] > valid(values[batch:])
            points, gain = np.where(is_near, points, afresh), np.where(is_near, np.inf, 0)
            points = self._reuse(
                self._guide,
                points,
                values[:batch],
                slopes[:, :batch],
                gain,
                tolerance,
                self._reuses - 1,
            )
        heights, gains, active = np.full(batch, -np.inf), np.zeros(batch), np.arange(batch)
        for _ in range(settings.INNER_STEPS):
            values, gradients, found = self.block.expand(points[:, active])
            entries[:, active], factors = found, self._factor(found)
            usable, damped = np.isfinite(values + found.sum(axis=0)), factors
            damping = np.zeros(len(active))
            for level in settings.DAMPINGS[3:12]:
                if not (indefinite := np.isnan(damped.log_det) & usable).any():
                    break
                damping[indefinite] = level
                damped = self._factor(found, damping)
            step = damped.solve(gradients) / (1 + (damping > 0))
            gain = (step * gradients).sum(axis=0)
            moved, reached, slopes = self._advance(points[:, active], values, step, gain)
            step = damped.solve(slopes)
            left = (step * slopes).sum(axis=0)
            # The factor is good where the step was short, or the density quadratic along it.
            done = (left < tolerance**2 * np.minimum(gain, 1)) | (gain < tolerance**2)
            done |= ~(reached > values) & (gain < 1)
            # Far below the mode, a rough value says as much as an exact one.
            depth = self._top - self._log_mass(reached, left, factors)
            done |= (
                (depth > settings.DEEPEST + 4 * left)
                & (depth < np.inf)
                & (reached > values)
                & may_be_rough
            )
            moved[:size] += np.where(done, step, 0)
            rising = ~done & (reached > values)
            moved = self._reuse(
                damped, moved, reached, slopes, np.where(rising, gain, 0), tolerance, self._reuses
            )
            points[:, active], gains[active] = moved, np.where(done, left, 0)
            heights[active] = np.where(done, reached, -np.inf)
            whole, active = len(active) == batch, active[rising]
            if not active.size:
                break
        factors = factors if whole else self._factor(entries)
        return Conditionals(points, self._log_mass(heights, gains, factors), factors)

    def _reuse(
        self,
        factors: Factors,
        points: np.ndarray,
        values: np.ndarray,
        slopes: np.ndarray,
        gain: np.ndarray,
        tolerance: float,
        steps: int,
    ) -> np.ndarray:
        """Step on with old factors, at the cost of a gradient each, while the gain falls fast."""
        for _ in range(steps):
            step = factors.solve(slopes)
            left = (step * slopes).sum(axis=0)
            gain = np.where((left < gain / 2) & (left > tolerance**2 / 10), left, np.nan)
            if np.isnan(gain).all():
                break
            points, values, slopes = self._advance(points, values, step, gain)
        return points

    def _advance(
        self, points: np.ndarray, values: np.ndarray, step: np.ndarray, gain: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take as much of each step as raises the density; return points, densities and slopes."""
        size, values, slopes = self.block.size, values.copy(), np.zeros_like(step)
        trying = np.flatnonzero(np.isfinite(gain + values))
        for length in 4.0 ** -np.arange(12):
            if not trying.size:
                break
            trial = points[:, trying]
            trial[:size] += length * step[:, trying]
            found, gradients = self.block.gradient(trial)
            enough = settings.ARMIJO * length * gain[trying] - settings.ROUNDING * np.abs(
                values[trying]
            )
            better = valid(found) - values[trying] >= enough
            at, trying = trying[better], trying[~better]
            points[:, at], values[at] = trial[:, better], found[better]
            slopes[:, at] = gradients[:, better]
        return points, values, slopes

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log marginal density at each point."""
        return self.in_pieces(
            lambda outer: (self.conditionals(outer, may_be_rough=True).values,), points
        )[0]

    def in_pieces(self, function: Callable, points: np.ndarray) -> Sequence[np.ndarray]:
        """Apply a function to as many points at a time as leave room for their factors."""
        return in_pieces(
            function, points, self.cost, max(self.plan.stored, int(self.block.cost.point / 20))
        )

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass."""
        return self.joint.supports(self._whole(points))

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and a rough gradient, at a cost that ignores their number.

        The log-determinant's part is a trace, estimated along a few fixed directions (Hutchinson,
        1990). That finds a mode's basin; `expand` is exact.
        """
        values, gradients = self.in_pieces(self._rough_gradient, points)
        return values, gradients

    def _rough_gradient(self, outer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found, size, step = (
            self.conditionals(outer, settings.ROUGHLY / 3),
            self.block.size,
            settings.MARGINAL_STEP,
        )
        signs = np.random.default_rng(0).choice([-step, step], (settings.TRACE_PROBES, size, 1))

        def forces(moves: list[np.ndarray]) -> np.ndarray:
            trials = np.tile(found.points, len(moves))
            trials[:size] += np.hstack(moves)
            return self.joint.force(trials).reshape(self.joint.size, len(moves), -1)

        moves = [found.factors.colour(z) for z in signs]
        around = forces([0 * moves[0], *moves, *(-move for move in moves)])
        total = around[:, 0] + (around[:, 1:].mean(axis=1) - around[:, 0]) / step**2
        # The block's mode moves with the hyperparameters, and carries its part of the gradient.
        move = step**2 * found.factors.solve(total[:size])
        carried = forces([move, -move])[size:]
        return found.values, total[size:] + (carried[:, 0] - carried[:, 1]) / (2 * step**2)

    def tangent(self, point: np.ndarray) -> tuple[Conditionals, np.ndarray]:
        """Return the block's conditional at a point, and its mode's derivative there."""
        centre = self.conditionals(point[:, None], settings.CLOSELY)
        size, steps = self.block.size, settings.MARGINAL_STEP * self._steps
        moves = np.vstack([np.zeros((size, self.size)), np.diag(steps)])
        forces = self.block.gradient(centre.points + np.hstack([moves, -moves]))[1]
        return centre, centre.factors.solve(np.subtract(*np.hsplit(forces, 2)) / (2 * steps))

    def expand(self, point: np.ndarray) -> Expansion:
        """Expand by differences, with one inner search: nearby modes are predicted from its own."""
        centre, slopes = self.tangent(point)
        if not np.isfinite(centre.values[0] + slopes.sum()):
            return Expansion(-np.inf, np.full(self.size, np.nan), np.eye(self.size))
        size, self._centre = self.block.size, centre.points[:, 0]
        self._slopes, self._guide, self._top = slopes, centre.factors, centre.values[0]

        def predicted(outer: np.ndarray) -> tuple[np.ndarray]:
            points = self._whole(outer)
            points[:size] += centre.factors.solve(self.block.gradient(points)[1])
            values, gradients, entries = self.block.expand(points)
            factors = self._factor(entries)
            gain = (factors.whiten_gradient(gradients) ** 2).sum(axis=0)
            return (self._log_mass(values, gain, factors),)

        is_small = self.size <= settings.CORNER_SIZE
        for _ in range(settings.RESCALINGS):
            steps = self._steps
            value, gradient, curvature = second_differences(
                lambda outer: self.in_pieces(predicted, outer)[0], point, np.diag(steps), is_small
            )
            wanted = settings.MARGINAL_STEP / np.sqrt(np.abs(curvature.diagonal()))
            change = np.nan_to_num(wanted).clip(settings.MOST_GROWTH**-4, settings.MOST_GROWTH)
            self._steps = steps * change
            if change.min() > settings.MOST_GROWTH**-2:
                break
        if not is_small:
            # Every pair would take a factor of its own, so the rough gradient is differenced.
            forces = self.force(point[:, None] + np.hstack([-np.diag(steps), np.diag(steps)]))
            curvature = np.subtract(*np.hsplit(forces, 2)) * steps[:, None] / 4
            curvature += curvature.T
        return Expansion(value, gradient / steps, curvature / steps / steps[:, None])
