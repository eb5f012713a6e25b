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
from pymc_laplace.inference.density import Problem
from pymc_laplace.inference.diagnostics.gaussian_error import GaussianError, gaussian_error
from pymc_laplace.inference.optimize.locate import Located, locate
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import Mode, NoMode
from pymc_laplace.inference.samplers import normal, proposals
from pymc_laplace.inference.samplers.hmc import hmc
from pymc_laplace.inference.samplers.modes import mix, mode_component
from pymc_laplace.inference.samplers.nuts import nuts
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample
from pymc_laplace.inference.transforms.base import Transform, TransformedDensity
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
    # Without a mode of its own, or with several, a block is fitted with everything else.
    is_unfit = problem.block and not (isinstance(located, Located) and located.block_is_unimodal)
    if is_unfit and (together := build(False)).block is None:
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
    transform: Transform = modes[own].transform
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
        return  # with modes still unfound, only chains that cross between them can be right
    is_simple = len(survey.modes) == 1 and not survey.outliers().size
    is_proved = problem.log_concave and (problem.only_scales or not problem.block)
    chains_cost = first.density.cost.of(count * settings.EASY_GRADIENTS)
    is_costly = chains_cost > settings.QUICK * (2 if is_proved else settings.EASY_GRADIENTS)
    plain = first.error

    # 1. The normal, as it is or moved. Weights check more than its few gradients do, so where
    # they are as quick, only a proof lets it go first.
    if is_simple and (is_proved or is_costly or outer.size > settings.MIXTURE_SIZE):
        yield normal.accept(first.density, plain, request, move=False)
    if is_simple and is_proved and not is_costly and chains_cost > settings.QUICK:
        yield normal.accept(first.density, plain, request, move=True)

    # 2. The normal, skewed to fit, where that saves a noticeable time.
    if is_simple and is_costly and plain.is_smooth:
        request.progress("skewing the approximation", 0)
        density, error = normal.skewed(first.density, plain, request.rng)
        if error.log_weights.var() < settings.NEGLIGIBLE * max(1, density.size / 5000):
            first = replace(first, density=density, error=error)
            yield normal.accept(density, error, request, move=True)

    # 3. Weights. In few dimensions a mixture reaches tails and modes that chains may miss, so it
    # gets many proposals. In more, needing many is itself a sign of mass that it has not seen.
    is_few = outer.size <= 2 * settings.COVERED_SIZE
    budget = settings.PROPOSALS[is_few + (outer.size <= settings.COVERED_SIZE)]
    weigh = partial(proposals.weigh_from, located, plain, request, is_few)
    exact = None
    if not isinstance(outer, Marginal):
        if (
            is_few
            or len(survey.modes) > 1
            or plain.log_weights.var() < settings.MOST_WEIGHT_VARIANCE
        ):
            yield weigh(
                outer,
                lambda x: (outer.log_density(x), x),
                settings.PROPOSALS[0] if is_proved else budget,
            )
    elif (
        variance := proposals.block_variance(located, request.rng)
    ) < settings.MOST_WEIGHT_VARIANCE:
        # The interpolated block is far the cheaper, but must hold wherever there is mass.
        cheap = proposals.Interpolated(located, first.transport, plain, request.rng)
        if holds := cheap.holds():
            yield weigh(
                cheap, cheap.lift, settings.PROPOSALS[variance < settings.LIMIT or not is_proved]
            )
        exact = partial(weigh, outer, partial(proposals.exact_lift, outer, request.rng), budget)
        # Chains would be slow to enter the places where it does not hold, and would not show it.
        is_due = variance < settings.NEARBY and is_few
        is_quick = variance < settings.LIMIT and outer.cost.of(count) < max(
            2 * settings.QUICK, chains_cost
        )
        if ((is_due or is_quick) and not holds) or not (is_simple or problem.only_scales):
            yield exact()
            exact = None

    # 4. Many chains on each mode, until NUTS, whose every gradient is a call, would be quicker.
    allowed = settings.HARD_GRADIENTS * np.clip(settings.NUTS_CALL / first.density.cost.point, 1, 4)
    yield _draw_by_mode(located, first, allowed, not problem.block and not is_costly, request)
    if exact:
        yield exact()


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
        starts = [(part.density, part.error.shift)]
        if isinstance(located.outer, Marginal):
            # A block that is far from normal can be easier to move as it is than by its transport.
            plain = TransformedDensity(part.density.density, unmoving(located.outer, mode))
            is_poor = (
                located.outer.size > settings.CORNER_SIZE and part.error.roughness > settings.FAR
            )
            starts.insert(0 if is_poor else 1, (plain, np.zeros(plain.size)))
        outcome = _race(
            [hmc(density, shift, tails, own_request) for density, shift in starts], budget
        )
        if isinstance(outcome, Failure):
            return outcome if len(modes) == 1 else Failure(outcome.reason)
        samples.append(outcome._replace(pareto_k=part.error.pareto_k))
    return mix(samples, modes, request.count, request.rng)


def _race(runs: list[Iterator[tuple[float, Sample | None]]], budget: float) -> Outcome:
    """Advance whichever run promises to finish first; the second starts if the first is slow."""
    needs, best = [0.0, 6.0 * settings.EASY_GRADIENTS][: len(runs)], None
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
