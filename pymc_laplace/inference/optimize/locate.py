"""Find the modes of a problem: of its density or, if it has a block, of the marginal."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, Problem, Restricted, valid
from pymc_laplace.inference.linalg.dense import Precision
from pymc_laplace.inference.optimize.explore import Effort, Survey, explore
from pymc_laplace.inference.optimize.lbfgs import lbfgs
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import (
    Mode,
    NoMode,
    approach,
    find_mode,
    newton,
    smoothed_mode,
)
from pymc_laplace.inference.samplers.sample import Request
from pymc_laplace.inference.transforms.base import (
    Mapped,
    Transform,
    TransformedDensity,
    squared_norm,
)


class Located(NamedTuple):
    """A problem's modes, and the densities that they belong to."""

    joint: Density
    #: The density of the coordinates outside any block.
    outer: Density
    survey: Survey
    #: Prior draws of those coordinates; none where a proof made them needless.
    prior: np.ndarray
    block_is_unimodal: bool = True


def _effort(problem: Problem, outer: Density) -> Effort:
    """Explore as much as is quick, and never less than what is not proved calls for."""
    cost, budget = outer.subsampled().cost, settings.INSTANT
    if problem.only_scales:
        # Basins are wide, so there is no need to climb to see them. With one scale, a scan is all.
        draws = cost.affords(settings.QUICK / 2, 0, settings.FEWEST_CLIMBS * 2 * (outer.size - 1))
        scan = cost.affords(budget / 4 / outer.size, settings.SCALE_SCAN, settings.SCAN[0])
        return Effort(draws, 0, scan)
    return Effort(
        cost.affords(
            settings.QUICK / 2 if outer.size <= settings.COVERED_SIZE else 2 * budget,
            *settings.PRIOR_DRAWS,
        ),
        cost.affords(4 * budget / settings.CLIMB_STEPS, settings.FEWEST_CLIMBS, settings.CLIMBS),
        cost.affords(4 * budget / outer.size, *settings.SCAN),
    )


def locate(problem: Problem, request: Request) -> Located | NoMode:
    """Return every mode that carries mass or, for a textbook approximation, the one uphill."""
    request.progress("finding the mode", 0)
    is_auto, rng = request.approximation == "auto", request.rng
    joint = outer = problem.density
    if problem.log_concave and not problem.block:
        mode = _polish(problem, joint, problem.start, reach=np.inf, is_auto=is_auto)
        if isinstance(mode, Mode):
            return Located(joint, joint, Survey([mode]), np.empty((joint.size, 0)))
        if mode.reason != "start":
            return mode

    first = problem.block.size if problem.block else 0
    # Many draws are of use only in few dimensions, and where basins may be narrow.
    is_few = joint.size - first <= 2 * settings.COVERED_SIZE and is_auto and not problem.only_scales
    count = int(np.clip(is_few * settings.IN_MEMORY / 16 / joint.size, *settings.PRIOR_DRAWS))
    prior, start = problem.prior(count, rng)[first:], problem.start[first:]
    # Until the first mode gives a scale, coordinates with no prior draws get that of their start.
    unknown, count = ~np.isfinite(prior), prior.shape[1]
    prior = np.where(unknown, start[:, None] + rng.uniform(-2, 2, prior.shape), prior)
    spread = np.subtract(*np.quantile(prior, [0.75, 0.25], axis=1))
    if is_few:
        # A mode that the prior disfavours can still hold a noticeable share of the mass.
        middle = np.median(prior, axis=1, keepdims=True)
        prior[:, 1::3] = middle + settings.INFLATION * (prior[:, 1::3] - middle)
    if problem.block:
        outer = Marginal(joint, problem.block, problem.start, spread)
    # A marginal is slow to evaluate far out, where a long Newton step would take it.
    reach = np.where(unknown.all(axis=1), np.inf, 1.5 * spread) if problem.block else np.inf

    def polish(point: np.ndarray) -> Mode | NoMode:
        return _polish(problem, outer, point, reach=reach, is_auto=is_auto)

    effort = _effort(problem, outer) if is_auto else Effort(0, 0, 0)

    def score(points: np.ndarray) -> np.ndarray:
        taken = points[:, : effort.draws]
        return valid(outer.subsampled().log_density(taken)) if effort.draws else np.empty(0)

    values = score(prior)
    mode = polish(start)
    # The start may be outside the support, or on a saddle or a plateau.
    for index in np.r_[np.argsort(-values), len(values) : count][: settings.CLIMBS]:
        if isinstance(mode, Mode) or (
            mode.reason != "start"
            and not (is_auto and problem.log_concave and not problem.improper)
        ):
            break
        mode = (
            other
            if isinstance(other := polish(prior[:, int(index)]), Mode) or mode.reason == "start"
            else mode
        )
    if isinstance(mode, NoMode):
        return _whole(mode, first)

    if problem.angles and is_auto:
        joint = outer = _wrap_angles(joint, list(problem.angles), mode.point)
    survey: Survey | NoMode = Survey([mode])
    if is_auto:
        request.progress("looking for other modes", 0)
        rows = unknown.all(axis=1)
        widths = np.exp(rng.uniform(0, np.log(2 * settings.ENDLESS), count))
        scatter = rng.standard_normal(prior.shape) * widths * mode.precision.sd[:, None]
        if rows.any():
            prior[rows, ::2] = (mode.point[:, None] + scatter)[rows, ::2]
            values = score(prior)
        survey = _explore_part(
            outer,
            mode,
            partial(_polish, problem, reach=reach, is_auto=True),
            partial(explore, prior=prior, effort=effort, values=values),
        )
    if isinstance(survey, Survey) and is_auto:
        survey = _endless(problem, outer, survey, first) or survey
    if isinstance(survey, NoMode):
        return _whole(survey, first)
    is_checked = is_auto and isinstance(outer, Marginal) and not problem.log_concave
    is_unimodal = not is_checked or _block_is_unimodal(problem, outer, survey.modes[0], rng)
    return Located(joint, outer, survey, prior, is_unimodal)


def _explore_part(
    density: Density, mode: Mode, polish: Callable, search: Callable
) -> Survey | NoMode:
    """Search a subsample of long data, and bring what turns up there back to all the rows."""
    part = density.subsampled()
    twin = mode if part is density else polish(part, mode.point)
    if isinstance(twin, NoMode):
        part, twin = density, mode  # as when only the subsample is separated
    survey = search(part, twin, polish=partial(polish, part, known=twin))
    if part is density:
        return survey
    if isinstance(survey, NoMode):
        return search(density, mode, polish=partial(polish, density, known=mode))
    points, found = survey.outliers()[:, : settings.CLIMBS], [mode]
    for other in (polish(density, m.point, known=mode) for m in survey.found if m is not twin):
        if isinstance(other, Mode) and min(m.distance(other.point[:, None])[0] for m in found) > 1:
            found.append(other)
    values = [valid(density.log_density(points))] if points.size else []
    return replace(survey, found=found, points=[points], values=values)


def _polish(
    problem: Problem,
    outer: Density,
    start: np.ndarray,
    known: Mode | None = None,
    *,
    reach: Any,
    is_auto: bool,
) -> Mode | NoMode:
    """Climb to a mode. For "auto", the highest point will do, unless it may be improper."""
    if isinstance(outer, Marginal):
        # A marginal's curvature is costly, and one more step is taken from within the tolerance.
        tolerance = settings.NEARBY if outer.size <= settings.CORNER_SIZE else 1
        if outer.size > settings.TRACE_PROBES and np.isfinite(reach).all():
            start = approach(outer, start, Precision(np.diag((reach / 10) ** -2.0)), settings.LIMIT)
        mode = newton(outer, start, tolerance, reach)
    else:
        mode = find_mode(outer, start, polish=True)
    if (
        isinstance(mode, Mode)
        or not is_auto
        or not np.isfinite(outer.log_density(mode.best[:, None])[0])
    ):
        return mode
    first = problem.density.size - outer.size
    flat, blamed = (
        [i - first for i in problem.improper if i >= first],
        np.abs(np.nan_to_num(mode.blame, nan=1)),
    )
    if known and flat:
        away = np.zeros(outer.size)
        away[flat] = np.abs((mode.best - known.point) / known.precision.sd)[flat]
        if away.max() > settings.TAIL_DISTANCE:
            return NoMode("unbounded", away, mode.best)
    if mode.reason == "start" or (
        mode.reason != "rough" and (blamed[flat] > blamed.max() / 10).any()
    ):
        return mode
    # A marginal is rough where its block has no clear mode, and is then of no use.
    is_unsound = isinstance(outer, Marginal) and not problem.log_concave
    return mode if is_unsound else smoothed_mode(outer, mode.best)


def _whole(failure: NoMode, first: int) -> NoMode:
    return failure._replace(blame=np.r_[np.zeros(first), failure.blame])


def _endless(problem: Problem, outer: Density, survey: Survey, first: int) -> NoMode | None:
    """Report a density that stays high without end, along coordinates with a flat prior."""
    flat, mode = [i - first for i in problem.improper if i >= first], survey.modes[0]
    points, _ = survey.visited(settings.NEGLIGIBLE)
    far = np.zeros(len(mode.point))
    far[flat] = (np.abs(points - mode.point[:, None])[flat]).max(axis=1) / mode.precision.sd[flat]
    if far.max() > settings.ENDLESS and survey.distance(points).max() > settings.ENDLESS:
        return NoMode("unbounded", far, mode.point)
    # Far from the origin, arithmetic may give out (NaN, not -inf) before the density falls.
    steps = np.linspace(0, settings.TAIL_DISTANCE, outer.cost.affords(settings.INSTANT, 4, 24))
    for axis in np.compress(np.abs(mode.point[flat]) > settings.TAIL_DISTANCE, flat):
        line = np.tile(mode.point[:, None], len(steps))
        line[axis] += np.sign(mode.point[axis]) * mode.precision.sd[axis] * steps
        values = outer.log_density(line)
        if (np.isnan(values[1:]) & (values[:-1] > mode.value - settings.NEGLIGIBLE)).any():
            return NoMode("unbounded", 1.0 * (np.arange(outer.size) == axis), mode.point)
    return None


def _wrap_angles(density: Density, angles: list[int], centre: np.ndarray) -> Density:
    """Keep angles within half a turn of a centre, so that the density's mass is finite."""

    def one_turn(points: np.ndarray) -> tuple[np.ndarray, float]:
        within = (np.abs(points[angles] - centre[angles, None]) <= np.pi).all(axis=0)
        return np.where(within, 0, -np.inf), 0.0

    return Restricted(density, one_turn)


class _Conditional(Transform):
    """Whitens a block at fixed hyperparameters, whose own coordinates do nothing."""

    def __init__(self, marginal: Marginal, outer: np.ndarray) -> None:
        self.centre, _, self.factors = marginal.conditionals(outer[:, None])
        self.size, self.cost = marginal.block.size, 2.0 * marginal.plan.stored

    def forward(self, z: np.ndarray) -> Mapped:
        padding = ((0, len(z) - self.size), (0, 0))
        return Mapped(
            self.centre + np.pad(self.factors.colour(z[: self.size]), padding),
            0.0,
            lambda gradient: np.pad(self.factors.whiten_gradient(gradient[: self.size]), padding),
        )


def _block_is_unimodal(
    problem: Problem, marginal: Any, mode: Mode, rng: np.random.Generator
) -> bool:
    """Climb from prior draws of the block, and tell whether all return to its one mode."""
    transform, size = _Conditional(marginal, mode.point), marginal.block.size
    starts = np.nan_to_num(problem.prior(settings.FEWEST_CLIMBS, rng) - transform.centre)
    # R⁻¹ = R'Q, and the gradient's change over a short step gives the product with Q.
    starts[size:] = 0
    starts *= settings.DIFFERENCE_STEP
    change = np.subtract(
        *np.hsplit(problem.density.force(transform.centre + np.hstack([-starts, starts])), 2)
    )
    z = transform.forward(starts).pullback(change / (2 * settings.DIFFERENCE_STEP))
    density = TransformedDensity(problem.density, transform)
    z, values = lbfgs(density, z, 2 * settings.CLIMB_STEPS, settings.ROUGHLY)
    top, gradients = density.log_density(0 * z[:, :1]), density.force(z)
    # In a block of many groups, each may have its own second mode, whatever the others' cost.
    is_apart = (np.abs(z).max(axis=0) > settings.FAR) & (squared_norm(gradients) < 1)
    strays = np.maximum(1, (np.abs(z) > settings.FAR).sum(axis=0))
    return not (is_apart & (values > top - settings.NEGLIGIBLE * strays)).any()
