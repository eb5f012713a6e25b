"""Spend only what a posterior needs: the normal, then weights, then Hamiltonian moves."""

import numpy as np
from scipy.special import logsumexp

from pymc_laplace.inference.ensemble import hamiltonian_sample
from pymc_laplace.inference.frames import Affine, Frame, Warped
from pymc_laplace.inference.heavy import rein_in
from pymc_laplace.inference.importance import importance_sample
from pymc_laplace.inference.mode import Mode
from pymc_laplace.inference.probe import MOST_ROUGHNESS, NEAR, Probe, probe, remeasure
from pymc_laplace.inference.sample import Progress, Sample
from pymc_laplace.inference.search import Share
from pymc_laplace.inference.skew import Skewed
from pymc_laplace.inference.target import Target
from pymc_laplace.inference.weights import Evidence

METHODS = ("normal", "skewed normal", "importance sampling", "hamiltonian moves")
# With the Monte Carlo error of 4,000 draws on top, this stays under 0.1 sd.
_TOLERANCE = 0.04
# The most rounds of adaptation, and the sd of log weights past which they have not worked.
_ROUNDS, _SKEWED_SPREAD = 6, 2.5
# The more a frame is skewed, the further out its tails must be checked.
_PAIRS_PER_SKEW, _TAIL_VISITS = 500, 200_000
# The cost per gradient up to which weighting thousands of draws takes only seconds.
_AFFORDABLE = 5e6
# Corrections cannot be checked on fewer draws than this.
_FEWEST_DRAWS = 1000
# Weights are hopeless when the log weights under the normal vary this much in many dimensions.
_WEIGHTED_SIZE, _WEIGHTED_VARIANCE = 12, 1.5


def _normal_centre(target: Warped, found: Probe) -> np.ndarray | None:
    """Return a centre at which a unit normal is accurate, if there is one."""
    if found.outside or found.roughness > MOST_ROUGHNESS or found.sd_error > 2 * _TOLERANCE:
        return None
    if found.mean_error < NEAR and max(found.second_order, found.sd_error / 2) < _TOLERANCE / 2:
        return found.shift
    centre = found.shift
    for _ in range(_ROUNDS):
        shift, mean_error, sd_error = remeasure(target, found, centre)
        centre = centre + shift
        if mean_error < NEAR:
            return centre if sd_error < _TOLERANCE else None
    return None


def _worth_skewing(target: Target, found: Probe) -> bool:
    """Prefer the exact corrections where they are quick, or affordable and much needed."""
    few = target.size <= _WEIGHTED_SIZE and target.cost < _AFFORDABLE and not target.streamed
    return target.expensive and not found.outside and not (few and found.roughness > MOST_ROUGHNESS)


def _skew(target: Warped, found: Probe, rng: np.random.Generator) -> tuple[Warped, Probe]:
    """Adapt each coordinate of the frame, for as long as that brings it closer to the target."""
    frame = Skewed.unbent(target.frame, target.size)
    # Among thousands of like coordinates, each point reaches the tails of some.
    most_pairs = _TAIL_VISITS / target.size
    for _ in range(_ROUNDS):
        frame = frame.improved(found)
        trial = Warped(target.target, frame)
        after = probe(trial, rng, refine=min(_PAIRS_PER_SKEW * frame.strongest, most_pairs))
        # Either measure is noisy, so it takes both to show that the step was for the worse.
        evener = after.log_weights.std() < 1.3 * found.log_weights.std()
        if not (evener or after.mean_error < 0.7 * found.mean_error):
            break
        stalled = found.mean_error < NEAR and after.sd_error > 0.8 * found.sd_error
        target, found = trial, after
        if found.mean_error < NEAR and (stalled or found.sd_error < 0.7 * _TOLERANCE):
            break
    return target, found


def correct(
    target: Target, frame: Frame, count: int, rng: np.random.Generator, progress: Progress
) -> tuple[Sample, Probe]:
    """Draw from a target with one mode. Also return the probe of the frame's own normal."""
    whitened, centre = Warped(target, frame), None
    progress("checking the approximation", 0)
    first = last = probe(whitened, rng)
    mean_error = first.mean_error + first.second_order + first.noise
    if max(mean_error, first.sd_error, first.roughness) < _TOLERANCE and not first.outside:
        centre = np.zeros(target.size)
    elif _worth_skewing(target, first):
        skewed, found = _skew(whitened, first, rng)
        # Far from normal, a few points say little of how to bend the frame.
        if found.log_weights.std() < _SKEWED_SPREAD * max(1, target.size / 5000) ** 0.5:
            whitened, last, centre = skewed, found, _normal_centre(skewed, found)
    # A plateau can begin beyond the probe's points, unless the log density is concave.
    if centre is None or not (target.streamed or target.is_concave):
        reined = rein_in(whitened)
        whitened, centre = reined, centre if reined is whitened else None
    if centre is not None:
        z = rng.normal(size=(target.size, count))
        if count >= _FEWEST_DRAWS:
            # Among thousands of means, chance alone would put some 0.06 sd off.
            z -= z.mean(axis=1, keepdims=True)
        z += centre[:, None]
        method = METHODS[bool(centre.any())]
        points = whitened.frame.place_all(z)
        return Sample(points, method, count, last.pareto_k, last.evidence), first
    enough, shift = max(count, _FEWEST_DRAWS), np.nan_to_num(last.shift)
    weighted = None
    if target.size <= _WEIGHTED_SIZE or last.log_weights.var() < _WEIGHTED_VARIANCE:
        weighted = importance_sample(whitened, shift, enough, rng, progress)
    sample = weighted or hamiltonian_sample(whitened, shift, enough, rng, progress)._replace(
        pareto_k=first.pareto_k
    )
    if enough > count:
        spaced = np.arange(count) * enough // count
        sample = sample._replace(points=sample.points[:, spaced], ess=min(sample.ess, count))
    return sample, first


def correct_mode(
    target: Target, mode: Mode, count: int, rng: np.random.Generator, progress: Progress
) -> tuple[Sample, Probe]:
    """Correct the normal at a target's only mode, in just the directions that can need it."""
    narrowed = target.narrowed(mode.frame)
    if narrowed is None:
        return correct(target, mode.frame, count, rng, progress)
    narrow, basis = narrowed
    sample, _ = correct(
        narrow, Affine(np.zeros(narrow.size), np.ones(narrow.size)), count, rng, progress
    )
    z = rng.normal(size=(target.size, count))
    z += basis @ (sample.points - basis.T @ z)
    found = probe(Warped(target, mode.frame), rng)
    return sample._replace(points=mode.frame.place_all(z)), found


def correct_modes(
    target: Target, modes: list[Mode], count: int, rng: np.random.Generator, progress: Progress
) -> Sample:
    """Correct each mode's share of the target, and mix the draws by the shares' masses."""
    samples = [
        correct(Share(target, modes, own), mode.frame, count, rng, progress)[0]
        for own, mode in enumerate(modes)
    ]
    masses = [
        sample.evidence or Evidence(mode.log_evidence, np.nan, "laplace")
        for sample, mode in zip(samples, modes, strict=True)
    ]
    total = float(logsumexp([mass.value for mass in masses]))
    shares = np.exp([mass.value - total for mass in masses])
    counts = np.diff(
        np.floor(np.r_[0, np.cumsum(shares)[:-1], 1] * count + rng.random()).astype(int)
    )
    points = np.hstack(
        [
            s.points[:, rng.choice(count, n, replace=False)]
            for s, n in zip(samples, counts, strict=True)
        ]
    )
    error = float(np.linalg.norm(shares * [mass.error for mass in masses]))
    return Sample(
        rng.permutation(points, axis=1),
        max((sample.method for sample in samples), key=METHODS.index),
        min(sample.ess for sample in samples),
        max(sample.pareto_k for sample in samples),
        Evidence(total, error, masses[0].method),
    )
