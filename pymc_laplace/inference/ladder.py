"""Spend only what a posterior needs: the normal, then weights, then Hamiltonian moves."""

import numpy as np
from scipy.special import logsumexp

from pymc_laplace.inference.ensemble import hamiltonian_sample
from pymc_laplace.inference.frames import Affine, Frame, Warped
from pymc_laplace.inference.importance import importance_sample
from pymc_laplace.inference.mode import Mode
from pymc_laplace.inference.probe import MOST_ROUGHNESS, Probe, probe
from pymc_laplace.inference.sample import Progress, Sample
from pymc_laplace.inference.search import Share
from pymc_laplace.inference.target import Target
from pymc_laplace.inference.weights import Evidence

METHODS = ("normal", "shifted normal", "importance sampling", "hamiltonian moves")
# With the Monte Carlo error of 4,000 draws on top, this stays under 0.1 sd.
_TOLERANCE = 0.04
# Corrections cannot be checked on fewer draws than this.
_FEWEST_DRAWS = 1000
# Weights are hopeless when the log weights under the normal vary this much in many dimensions.
_WEIGHTED_SIZE, _WEIGHTED_VARIANCE = 12, 1.5


def _normal_centre(target: Warped, seed: int, found: Probe) -> tuple[np.ndarray, Probe] | None:
    """Return a centre at which a unit normal is accurate, and the probe that shows it."""
    centre = np.zeros(target.size)
    # Where exact corrections are quick, the normal is kept only if they could add nothing.
    roughness, shifts = (MOST_ROUGHNESS, 3) if target.expensive else (_TOLERANCE, 0)
    for remaining in range(shifts, -1, -1):
        if found.outside or found.roughness > roughness or found.sd_error > 2 * _TOLERANCE:
            return None
        if found.mean_error < _TOLERANCE or not remaining:
            break
        centre = centre + found.shift
        found = probe(target, seed, centre, refine=True)
    return (centre, found) if max(found.mean_error, found.sd_error) < _TOLERANCE else None


def correct(
    target: Target, frame: Frame, count: int, rng: np.random.Generator, progress: Progress
) -> tuple[Sample, Probe]:
    """Draw from a target with one mode. Also return the probe of the frame's own normal."""
    whitened, seed = Warped(target, frame), int(rng.integers(2**63))
    progress("checking the approximation", 0)
    first = probe(whitened, seed, refine=True)
    if accurate := _normal_centre(whitened, seed, first):
        centre, last = accurate
        z = rng.normal(size=(target.size, count))
        if count >= _FEWEST_DRAWS:
            # Among thousands of means, chance alone would put some 0.06 sd off.
            z -= z.mean(axis=1, keepdims=True)
        z += centre[:, None]
        method = METHODS[last is not first]
        return Sample(frame.place_all(z), method, count, last.pareto_k, last.evidence), first
    enough, shift = max(count, _FEWEST_DRAWS), np.nan_to_num(first.shift)
    weighted = None
    if target.size <= _WEIGHTED_SIZE or first.log_weights.var() < _WEIGHTED_VARIANCE:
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
    found = probe(Warped(target, mode.frame), int(rng.integers(2**63)))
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
