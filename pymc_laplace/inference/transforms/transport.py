"""A transform for a hierarchy, in which the block's centre and scale follow the hyperparameters.

Given hyperparameters h, the block's normal approximation draws m(h) + s(h) L(h)'⁻¹ (t(h) z), in
the notation of `Factors`. Solving for that at every draw would be slow, so m, s, L and t are found
along each axis of h and interpolated. Any smooth interpolant gives an exact change of variables;
its quality only sets how much is left for the samplers to do.
"""

from itertools import combinations

import numpy as np
from scipy.linalg import lapack

from pymc_laplace.inference import settings
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import Mode
from pymc_laplace.inference.transforms.base import Affine, Composed, Mapped, Transform
from pymc_laplace.inference.transforms.metric import Metric
from pymc_laplace.inference.transforms.tails import PowerTails


def _visit(marginal: Marginal, outer: np.ndarray) -> dict[str, np.ndarray]:
    """Return what is interpolated, with a last axis over the points."""
    points, values, factors = marginal.conditionals(outer)
    dense = [lapack.dtrtri(root, lower=True, unitdiag=True)[0].T.ravel() for root in factors.dense]
    constraints = [np.vstack([v, np.log(shrinkage)]) for _, v, shrinkage in factors.constraints]
    return {
        "value": values,
        "centre": points[marginal.plan.order],
        "scale": factors.scale,
        "spread": factors.spread,
        "sparse": factors.lower,
        "dense": np.array(dense).reshape(len(values), -1).T,
        "constraints": np.array(constraints).reshape(-1, marginal.block.size + 1, len(values)),
    }


def _design(marginal: Marginal, mode: Mode) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Visit the mode, the axes and the corners between them. Offsets are in sd from the mode."""
    size, sd = marginal.size, mode.precision.sd
    # The axes hold the other hyperparameters fixed, so their falls are the steeper.
    steepness = np.tile((sd / mode.precision.scale) ** 2, 2)
    sides, offsets, visits = np.hstack([np.eye(size), -np.eye(size)]), [], []

    def visit(x: np.ndarray) -> dict[str, np.ndarray]:
        found = _visit(marginal, mode.point[:, None] + sd[:, None] * x)
        usable = np.isfinite(found["value"])
        offsets.append(x[:, usable])
        visits.append({key: array[..., usable] for key, array in found.items()})
        return found

    first, *later = settings.KNOTS
    found = visit(np.hstack([np.zeros((size, 1)), first[0] * sides]))
    # A parabola will do along an axis where the density is normal and the block's log sds a line.
    sds = np.log(found["scale"] * found["spread"])
    up, down = np.hsplit(sds[:, 1:] - sds[:, :1], 2)
    bend = np.maximum(np.abs(up + down), np.abs(up - down) / 8).max(axis=0)
    falls = (mode.value - found["value"][1:]) / steepness
    skew = np.abs(np.sqrt(2 * falls) / first[0] - 1).reshape(2, -1).max(axis=0)
    gentle = np.maximum(bend, skew) < settings.GENTLE
    going = ~np.tile(gentle, 2)
    for knots in later:
        if going.any():
            values = visit(np.hstack([knot * sides[:, going] for knot in knots]))["value"]
            falls = (mode.value - values[-going.sum() :]) / steepness[going]
            going[going] = falls < settings.NEGLIGIBLE + 2
    corners = [
        side * settings.CORNER * (sides[:, i] + sign * sides[:, j])
        for i, j in combinations(range(size if size <= settings.CORNER_SIZE else 0), 2)
        for side, sign in [(1, -1), (-1, -1), (1, 1), (-1, 1)][: 1 if gentle[[i, j]].any() else 4]
    ]
    if corners:
        visit(np.array(corners).T)
    found = {key: np.concatenate([v[key] for v in visits], axis=-1) for key in visits[0]}
    on_axis = np.count_nonzero(x := np.hstack(offsets), axis=0) == 1
    found["fall"] = np.maximum(found["value"][0] - found["value"], 0)
    found["fall"] /= np.where(on_axis, steepness[np.abs(x).argmax(axis=0)], 1)
    return x, found


class _Features:
    """One, the offsets, a multiquadric (Hardy, 1971) at each inner knot, and pairwise products."""

    def __init__(self, x: np.ndarray) -> None:
        on_axis = np.count_nonzero(x, axis=0) <= 1
        knots = [np.unique(row[on_axis]) for row in x]
        self._axes = np.concatenate([np.full(len(k[1:-1]), i) for i, k in enumerate(knots)])
        self._knots = np.concatenate([k[1:-1] for k in knots])[:, None]
        self._widths = np.concatenate([k[2:] - k[:-2] for k in knots])[:, None] / 3
        pairs = np.nonzero(np.triu((x != 0) @ (x != 0).T, 1))
        self._first, self._second = pairs
        self._to_axes = np.eye(len(x))[:, np.r_[np.arange(len(x)), self._axes, *pairs]]

    def __call__(self, x: np.ndarray) -> Mapped:
        away = x[self._axes] - self._knots
        bends = np.sqrt(away * away + self._widths**2)
        # A bounded stand-in for x keeps the products tame far out.
        soft = np.tanh(x / (2 * settings.CORNER))
        first, second = soft[self._first], soft[self._second]

        def pullback(gradient: np.ndarray) -> np.ndarray:
            lines, bent, paired = np.split(gradient[1:], [len(x), len(x) + len(bends)])
            paired = paired / (2 * settings.CORNER)
            by_pair = paired * second * (1 - first**2), paired * first * (1 - second**2)
            return self._to_axes @ np.vstack([lines, bent * away / bends, *by_pair])

        return Mapped(np.vstack([np.ones((1, x.shape[1])), x, bends, first * second]), 0, pullback)


def _patterns(entries: np.ndarray, units: np.ndarray, say: np.ndarray) -> tuple[np.ndarray, ...]:
    """Write each column as the first plus a few patterns of change; return them and their weights.

    A change times `units` is how far it moves a draw, in sd, and `say` is how much a column counts.
    """
    changes = entries - entries[:, :1]
    moves = changes * units[:, None]
    squares, vectors = np.linalg.eigh(moves.T @ moves * say * say[:, None])
    noticeable = squares > settings.NOTICEABLE**2 * (say @ say)
    recipes = (vectors * say[:, None])[:, noticeable][:, -settings.MOST_PATTERNS :]
    weights = (moves @ recipes).T @ moves / squares[noticeable][-settings.MOST_PATTERNS :, None]
    return np.hstack([entries[:, :1], changes @ recipes]), np.vstack([np.ones(len(say)), weights])


class Transport(Transform):
    """Maps standard normals for a block, and the hyperparameters as they are, to a whole point."""

    def __init__(self, marginal: Marginal, mode: Mode) -> None:
        self._plan = plan = marginal.plan
        self._mode, self._low_rank = mode, marginal.block.low_rank
        x, found = _design(marginal, mode)
        on_axis = np.count_nonzero(x, axis=0) == 1
        self._tails = PowerTails(x[:, on_axis], found["fall"][on_axis])
        self._features = _Features(x)
        say = np.exp(-np.minimum(found["fall"], settings.DEEPEST) / 4)
        fit = say[:, None] * np.linalg.pinv(self._features(x).points * say)

        spread, left = found["spread"][:, 0], plan.size - plan.count
        columns = np.repeat(np.arange(plan.count), np.diff(plan.starts))
        units = spread[plan.rows] / spread[columns]
        self._sparse, weights = _patterns(found["sparse"], units, say)
        units = (spread[plan.count :] / spread[plan.count :, None]).ravel()
        dense, dense_weights = _patterns(found["dense"], units, say)
        self._dense = dense.T.reshape(len(dense_weights) * left, left)

        # A standardised effect that the data pin down has a centre proportional to its scale, and
        # a coefficient a steady one. Each is interpolated in the form that is closer to a line.
        centres, scales = found["centre"], found["scale"]
        line = np.vstack([np.ones(x.shape[1]), x])
        bend = (np.eye(x.shape[1]) - np.linalg.pinv(line) @ line) * say
        plain, relative = np.abs(centres @ bend / scales), np.abs(centres / scales @ bend)
        # The plain form keeps a sum that is constrained.
        is_free = ~self._low_rank[plan.order].any(axis=1)
        self._relative = ((relative.sum(axis=1) < plain.sum(axis=1)) & is_free)[:, None]
        logs = np.log(scales), np.log(found["spread"])
        tables = [
            np.where(self._relative, centres / scales, centres),
            *logs,
            weights,
            dense_weights,
        ]
        self._cuts = np.cumsum([len(table) for table in [*tables, *found["constraints"]]])[:-1]
        self._coefficients = np.vstack([*tables, *found["constraints"]]) @ fit
        self._log_det = (np.sum(logs, axis=(0, 1)) + found["constraints"][:, -1].sum(axis=0)) @ fit
        products = 2 * (self._coefficients.size + dense.size) / settings.BLAS_SPEED
        self.cost = 30 * plan.size + self._sparse.size / 2 + products

    def whitening(self, bend_tails: bool) -> Transform:
        """Return the whole transform, from standard normals for the hyperparameters too."""
        size, precision = len(self._mode.point), self._mode.precision
        outer: Transform = self._mode.transform
        if bend_tails:
            correlate = Affine(np.zeros(size), precision.root / precision.sd[:, None])
            outer = Composed(
                correlate, Composed(self._tails, Affine(self._mode.point, np.diag(precision.sd)))
            )
        return Composed(outer, self, self._plan.size)

    def forward(self, z: np.ndarray) -> Mapped:
        """Map the block's standard normals to its values, given the hyperparameters after them."""
        plan, size, count, batch = self._plan, self._plan.size, self._plan.count, z.shape[1]
        sd = self._mode.precision.sd[:, None]
        features = self._features((z[size:] - self._mode.point[:, None]) / sd)
        fitted = self._coefficients @ features.points
        np.exp(fitted[size : 3 * size], out=fitted[size : 3 * size])
        centre, scale, spread, weights, dense_weights, *constraints = np.split(fitted, self._cuts)
        spread_out = spread * z[:size]
        mixed, sparse = spread_out.copy(), (plan.starts, plan.rows, self._sparse, weights)
        products = (self._dense @ mixed[count:]).reshape(len(dense_weights), size - count, batch)
        mixed[count:] = np.einsum("pib,pb->ib", products, dense_weights)
        plan.kernels.substitute_mixed(*sparse, mixed)
        relative = centre * self._relative
        scaled = scale * (mixed + relative)
        offsets, sums = scaled[plan.position], []
        for u, constraint in zip(self._low_rank.T, constraints, strict=True):
            sums.append(u @ offsets)
            offsets += constraint[:-1] * (np.expm1(constraint[-1]) * sums[-1])
        offsets += (centre - relative)[plan.position]

        def pullback(gradient: np.ndarray) -> np.ndarray:
            by_fitted, slope = np.empty_like(fitted), gradient[:size]
            by_centre, by_scale, by_spread, by_weights, by_dense, *by_constraints = np.split(
                by_fitted, self._cuts
            )
            by_centre[:] = ordered = slope[plan.order]
            for k in reversed(range(len(sums))):
                v, change = constraints[k][:-1], np.expm1(constraints[k][-1])
                along = (v * slope).sum(axis=0)
                by_constraints[k][:-1] = slope * (change * sums[k])
                by_constraints[k][-1] = along * sums[k] * (change + 1)
                slope = slope + self._low_rank[:, k, None] * (change * along)
                ordered = slope[plan.order]
            np.multiply(ordered, scaled, out=by_scale)
            ordered *= scale
            np.copyto(by_centre, ordered, where=self._relative)
            by_weights[:] = plan.kernels.pull_mixed(*sparse, mixed, ordered)
            by_dense[:] = np.einsum("pib,ib->pb", products, ordered[count:])
            ordered[count:] = self._dense.T @ (dense_weights[:, None] * ordered[count:]).reshape(
                len(self._dense), batch
            )
            np.multiply(ordered, spread_out, out=by_spread)
            by_features = self._coefficients.T @ by_fitted + self._log_det[:, None]
            return np.vstack(
                [spread * ordered, gradient[size:] + features.pullback(by_features) / sd]
            )

        return Mapped(np.vstack([offsets, z[size:]]), self._log_det @ features.points, pullback)


def unmoving(marginal: Marginal, mode: Mode) -> Transform:
    """Return a plain scaling about a mode, under which the block ignores the hyperparameters."""
    point, _, factors = marginal.conditionals(mode.point[:, None])
    scale = np.r_[factors.scale[marginal.plan.position, 0], mode.precision.scale]
    return Metric(point[:, 0], scale, np.zeros((len(scale), 0)), np.eye(0))
