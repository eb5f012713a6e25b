"""All the routing of a fit: locate the modes, whiten each, and try the stages in order of cost.

Each stage returns draws that meet `accuracy.shortfall`, or a `Failure`. Costs choose the order
and when to move on; they never change that standard.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, Problem
from pymc_laplace.inference.diagnostics.gaussian_error import GaussianError, gaussian_error
from pymc_laplace.inference.optimize.locate import Located, locate
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import Mode, NoMode
from pymc_laplace.inference.samplers import normal, proposals
from pymc_laplace.inference.samplers.hmc import hmc
from pymc_laplace.inference.samplers.mixture import Lift, weigh
from pymc_laplace.inference.samplers.modes import mix, mode_component
from pymc_laplace.inference.samplers.nuts import nuts
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample
from pymc_laplace.inference.transforms.base import TransformedDensity
from pymc_laplace.inference.transforms.transport import Transport, unmoving

type Outcome = Sample | Failure


class Posterior(NamedTuple):
    """The outcome of a fit, the modes that it started from, and the error of the first's normal."""

    outcome: Outcome
    located: Located
    error: GaussianError


@dataclass
class _Part:
    """One mode's part of the posterior, whitened, and how far that is from a standard normal."""

    density: TransformedDensity
    error: GaussianError
    transport: Transport | None = None


def infer(build: Callable[[bool], Problem], request: Request) -> Posterior | NoMode:
    """Fit the problem that `build` returns, with its block integrated out or, failing that, not."""
    problem = build(True)
    located = locate(problem, request)
    if problem.block and not (isinstance(located, Located) and located.block_is_unimodal):
        # Without a mode of its own, or with several, a block is fitted with everything else.
        if (together := build(False)).block is None:
            problem, located = together, locate(together, request)
    if isinstance(located, NoMode):
        return located

    request.progress("checking the approximation", 0)
    first = _whiten(located, 0, request)
    error = first.error
    if request.approximation != "auto":
        return Posterior(normal.textbook(first.density, error, request), located, error)

    enough = replace(request, count=max(request.count, settings.FEWEST_DRAWS))
    outcome = _draw(problem, located, first, enough)
    if isinstance(outcome, Sample) and enough.count > request.count:
        outcome = outcome.take(np.arange(request.count) * enough.count // request.count)
        outcome = outcome._replace(ess=min(outcome.ess, request.count))
    return Posterior(outcome, located, error)


def _whiten(located: Located, own: int, request: Request) -> _Part:
    modes, transport = located.survey.modes, None
    transform = modes[own].transform
    if isinstance(located.outer, Marginal):
        transport = Transport(located.outer, modes[own])
        transform = transport.whitening(bend_tails=request.approximation == "auto")
    density = TransformedDensity(mode_component(located.joint, modes, own), transform)
    return _Part(density, gaussian_error(density, request.rng), transport)


def _draw(problem: Problem, located: Located, first: _Part, request: Request) -> Outcome:
    """Return the first draws that meet the standard, with NUTS as the last resort."""
    seen = None
    for outcome in _stages(problem, located, first, request):
        if isinstance(outcome, Sample):
            return outcome
        seen = outcome.sample.points if outcome.sample and not request.first else seen
    if seen is None:
        seen = proposals.rough_draws(located, first.density, request.rng)
    return nuts(located.joint, seen, request)


def _stages(
    problem: Problem, located: Located, first: _Part, request: Request
) -> Iterator[Outcome]:
    """Try each stage that the evidence so far leaves open, cheapest first."""
    survey, outer, count = located.survey, located.outer, request.count
    if problem.simplify:
        yield _draw_simplified(problem.simplify, survey.modes[0], request)
    if not survey.complete:
        return
    modes, plain = survey.modes, first.error
    is_simple = len(modes) == 1 and not survey.outliers().size
    is_proved = problem.log_concave and (problem.only_scales or not problem.block)
    chains_cost = first.density.cost.of(count * settings.EASY_GRADIENTS)
    is_costly = first.density.cost.of(count, settings.ROUNDS) > settings.QUICK
    is_costly |= is_proved and chains_cost > 2 * settings.QUICK
    is_small = outer.size <= settings.MIXTURE_SIZE

    # 1. The normal as it is. Weights check more than its few gradients do, so if they are as
    # quick, only a proof lets it go first.
    if is_simple and (is_proved or is_costly or not is_small):
        yield normal.accept(first.density, first.error, request, move=False)
    if is_simple and is_proved and not is_costly and chains_cost > settings.QUICK:
        yield normal.accept(first.density, first.error, request, move=True)
    # 2. The normal, skewed to fit, where that saves a noticeable time.
    if is_simple and is_costly and first.error.is_smooth:
        request.progress("skewing the approximation", 0)
        density, error = normal.skewed(first.density, first.error, request.rng)
        if error.log_weights.var() < settings.NEGLIGIBLE * max(1, density.size / 5000):
            first = replace(first, density=density, error=error)
            yield normal.accept(density, error, request, move=True)

    # 3. Weights. On a log-concave density, chains are as safe and take few gradients a draw.
    # Otherwise a mixture reaches tails and modes that chains may miss, and gets longer.
    patience = (
        chains_cost / 2 if is_proved and is_simple else max(4 * settings.QUICK, 4 * chains_cost)
    )
    local = is_small and not (is_proved and outer.size > settings.CORNER_SIZE)

    def weigh_on(density: Density, lift: Lift, budget: float) -> Outcome:
        start = proposals.components(located, density, plain, count)

        def bounded(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, whole = lift(points)
            return values + survey.bounds(points)[0], whole

        return weigh(density, bounded, start, count * budget, local, request)

    least, most = settings.EASY_GRADIENTS / 2, settings.HARD_GRADIENTS / (10 if local else 100)
    budget, exact = np.clip(patience / outer.cost.of(count), least, most), None
    if not isinstance(outer, Marginal):
        if local or first.error.log_weights.var() < settings.MOST_WEIGHT_VARIANCE:
            yield weigh_on(outer, lambda x: (outer.log_density(x), x), budget)
    elif is_small and proposals.block_is_normal(outer, modes[0].point, request.rng):
        assert first.transport is not None
        shift = np.nan_to_num(plain.shift[: outer.block.size]).clip(-0.5, 0.5)
        cheap = proposals.Interpolated(located.joint, first.transport, shift, request.rng)
        # The interpolated block is far the cheaper, but must hold wherever there is mass.
        if holds := len(modes) == 1 and cheap.holds(outer, survey):
            yield weigh_on(
                cheap, cheap.lift, np.clip(patience / cheap.cost.of(count), least, 4 * least)
            )
        exact = partial(weigh_on, outer, partial(proposals.exact_lift, outer, request.rng), budget)
        is_quick = outer.cost.of(count) < max(2 * settings.QUICK, chains_cost) and not holds
        if is_quick or not (is_simple or problem.only_scales):
            yield exact()
            exact = None

    # 4. Many chains on each mode, until exact weights or NUTS would be the quicker.
    budget = hardest = settings.HARD_GRADIENTS * max(
        1, min(4, settings.NUTS_CALL / first.density.cost.point)
    )
    if exact and not holds:
        budget = min(budget, 2 * outer.cost.point / first.density.cost.point)
    if budget > settings.EASY_GRADIENTS:
        yield _draw_by_mode(located, first, budget, not problem.block and not is_costly, request)
    if exact:
        yield exact()
        if budget < hardest:
            yield _draw_by_mode(located, first, hardest, False, request)


def _draw_by_mode(
    located: Located, first: _Part, budget: float, tails: bool, request: Request
) -> Outcome:
    modes, samples = located.survey.modes, []
    total = np.logaddexp.reduce([mode.log_evidence for mode in modes])
    for own, mode in enumerate(modes):
        part = _whiten(located, own, request) if own else first
        # A mode's share of the draws, with room for the error of its Laplace estimate.
        share = min(1, 2 * np.exp(mode.log_evidence - total))
        own_request = replace(request, count=max(settings.FEWEST_DRAWS, int(share * request.count)))
        runs = [(part.density, part.error.shift)]
        if isinstance(located.outer, Marginal):
            plain = TransformedDensity(part.density.density, unmoving(located.outer, mode))
            runs.append((plain, np.zeros(plain.size)))
        outcome = _race(
            [hmc(density, shift, tails, own_request) for density, shift in runs], budget
        )
        if isinstance(outcome, Failure):
            return outcome if len(modes) == 1 else Failure(outcome.reason)
        samples.append(outcome._replace(pareto_k=part.error.pareto_k))
    return mix(samples, modes, request.count, request.rng)


def _race(runs: list[Iterator[tuple[float, Sample | None]]], budget: float) -> Outcome:
    """Advance whichever run promises to finish first. The later ones start only if the first is slow.

    A block that is far from normal can be easier to move as it is than through its transport.
    """
    needs, best = [0.0] + [8.0 * settings.EASY_GRADIENTS] * (len(runs) - 1), None
    while min(needs) < budget:
        at = int(np.argmin(needs))
        needs[at], sample = next(runs[at])
        if sample and not needs[at]:
            return sample
        best = sample or best
    return Failure("the chains mix too slowly", best)


def _draw_simplified(simplify: Callable, mode: Mode, request: Request) -> Outcome:
    """Take a simpler form of the problem through the stages."""
    (problem, restore), whole = simplify(mode), replace(request, first=0)
    if isinstance(located := locate(problem, whole), Located):
        for outcome in _stages(problem, located, _whiten(located, 0, whole), whole):
            if isinstance(outcome, Sample):
                stats = {key: value for key, value in outcome.stats.items() if key != "lp"}
                return outcome._replace(
                    points=restore(outcome.points, request.rng)[request.first :], stats=stats
                )
    return Failure("the simpler form is no easier")
