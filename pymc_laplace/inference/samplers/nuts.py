"""The last stage: nutpie's NUTS, started and preconditioned from what the fit has learnt."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density
from pymc_laplace.inference.diagnostics.accuracy import chain_diagnostics, shortfall
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample, chain_sample
from pymc_laplace.inference.transforms.base import squared_norm
from pymc_laplace.parallel import workers

_CHAINS = 4
_STATS = {"diverging": "diverging", "energy": "energy", "lp": "logp", "n_steps": "n_steps"}
_STATS |= {"acceptance_rate": "mean_tree_accept", "step_size": "step_size", "tree_depth": "depth"}


def _run(density: Density, seen: np.ndarray, request: Request, **options: Any) -> dict:
    """Return the draws and statistics, with the axes (time, chain) last."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    size, centre, sd = density.size, seen.mean(axis=1), seen.std(axis=1)
    sd, root = np.where(sd > 0, sd, 1), None
    scores, chosen = (seen - centre[:, None]) / sd[:, None], [0]
    if size * size / settings.BLAS_SPEED < density.cost.point and size < seen.shape[1] / 10:
        ridge = np.sqrt(settings.ROUNDING) * np.eye(size)
        root = sd[:, None] * np.linalg.cholesky(scores @ scores.T / seen.shape[1] + ridge)
    # Starts that are far apart let R-hat see any modes that the chains cannot cross between.
    for _ in range(_CHAINS - 1):
        gaps = [squared_norm(scores - scores[:, [at]]) for at in chosen]
        chosen.append(int(np.min(gaps, axis=0).argmax()))
    starts = seen.T[chosen] - centre
    # nutpie scales by the first gradient, and refuses one with a zero, as at a mode.
    starts += settings.CURVATURE_STEP * sd * request.rng.standard_normal(starts.shape)
    starts = starts / sd if root is None else np.linalg.solve(root, starts.T).T

    queue = cycle(starts)

    def forward(z: np.ndarray) -> np.ndarray:
        return centre + (sd * z if root is None else root @ z)

    def make_density() -> Callable:
        evaluate = density.pointwise()

        def whitened(z: np.ndarray) -> tuple[float, np.ndarray]:
            with np.errstate(all="ignore"):
                value, gradient = evaluate(forward(z))
                return float(value), sd * gradient if root is None else gradient @ root

        return whitened

    def report(chains: list) -> None:
        done = sum(chain.finished_draws for chain in chains)
        request.progress("NUTS", done / sum(chain.total_draws for chain in chains))

    model = from_pyfunc(
        size,
        make_density,
        lambda *_: lambda z: {"x": forward(z)[request.first :]},
        [np.dtype("float64")],
        [(size - request.first,)],
        ["x"],
        make_initial_point_fn=lambda _: next(queue).copy(),
    )
    trace = nutpie.sample(
        model,
        chains=_CHAINS,
        # Threads only fight over Python's lock, unless a gradient is long enough to release it.
        cores=workers() if density.cost.point > 100 * settings.NUMPY_CALL else 1,
        seed=int(request.rng.integers(2**63)),
        save_warmup=False,
        progress_bar=False,
        progress_callback=report,
        **options,
    )
    stats = {ours: trace["sample_stats"][theirs].to_numpy().T for ours, theirs in _STATS.items()}
    stats["lp"] = stats["lp"].astype(float)
    return stats | {"points": trace["posterior"]["x"].to_numpy().T}


def nuts(density: Density, seen: np.ndarray, request: Request) -> Sample | Failure:
    """Run NUTS from the rough draws `seen`, and again longer or in shorter steps if need be."""
    count, length, thin = request.count, -(-request.count // _CHAINS), 1
    target = request.target_accept or settings.ACCEPTANCE
    targets = [target, *(t for t in settings.CAUTIOUS_ACCEPTANCES if t > target)]
    for attempt in range(len(settings.CAUTIOUS_ACCEPTANCES) + 1):
        run = _run(density, seen, request, draws=length * thin, target_accept=targets[0])
        divergence = run["diverging"].mean()
        run = {key: values[..., thin - 1 :: thin, :] for key, values in run.items()}
        shares, r_hat = chain_diagnostics(run["points"])
        sample = chain_sample(run, "NUTS", shares, r_hat, count)
        factor, diverged = shortfall(shares), divergence > settings.MOST_DIVERGENCE
        # Chains that disagree outright, twice, are not about to agree.
        if (factor <= 1 and not diverged) or (attempt and not r_hat < 2 * settings.MOST_R_HAT - 1):
            break
        targets = targets[1:] if diverged and targets[1:] else targets
        # Whole trees take over a thousand gradients, and thinning them would take hours.
        most = max(1, 4 * settings.HARD_GRADIENTS / run["n_steps"].mean())
        thin = int(np.ceil(min(thin * max(1.3 * factor, 1), most, 4 * thin + 4)))
        seen = seen if request.first else sample.points
    usable = (
        sample.ess * settings.DRAWS / count >= settings.LEAST_ESS and r_hat < settings.MOST_R_HAT
    )
    if usable and not diverged:
        return sample
    return Failure(
        f"NUTS's {count:,} draws are worth {sample.ess:.0f} independent ones, R-hat is "
        f"{r_hat:.2f}, and {divergence:.1%} of its moves diverged",
        sample,
        1 / shares[: len(sample.points)],
    )
