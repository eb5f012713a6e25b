"""Draw PyTensor's random variables for a whole batch at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pymc.distributions.continuous import BetaClippedRV, TruncatedNormalRV
from pytensor.tensor.random import basic

from pymc_laplace.backend.slots import Kernel, Slot, constant, expanded, working_dtype
from pymc_laplace.truncated import truncated_normal

type Rng = np.random.Generator


def _dirichlet(rng: Rng, alpha: np.ndarray, size: tuple) -> np.ndarray:
    # On the log scale, since gamma draws with a small shape underflow.
    shape = size + alpha.shape[-1:]
    logs = np.log(rng.standard_gamma(alpha + 1, shape)) + np.log(rng.random(shape)) / alpha
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _categorical(rng: Rng, p: np.ndarray, size: tuple) -> np.ndarray:
    return (p.cumsum(axis=-1)[..., :-1] <= rng.random(size)[..., None]).sum(axis=-1)


def _truncated_normal(rng: Rng, mu: Any, sigma: Any, lower: Any, upper: Any, size: tuple) -> Any:
    return truncated_normal(rng, np.broadcast_to(mu, size), sigma, lower, upper)


def _beta(rng: Rng, a: np.ndarray, b: np.ndarray, size: tuple) -> np.ndarray:
    return np.clip(rng.beta(a, b, size), np.nextafter(0, 1), np.nextafter(1, 0))


# PyTensor's own versions of these loop in Python, or import scipy.stats, which takes half a second.
SAMPLERS: dict[type, Callable] = {
    basic.BernoulliRV: lambda rng, p, size: rng.binomial(1, p, size),
    basic.CategoricalRV: _categorical,
    basic.CauchyRV: lambda rng, loc, scale, size: loc + scale * rng.standard_cauchy(size),
    basic.DirichletRV: _dirichlet,
    basic.GumbelRV: lambda rng, loc, scale, size: rng.gumbel(loc, scale, size),
    basic.HalfNormalRV: lambda rng, loc, scale, size: loc + np.abs(rng.normal(0, scale, size)),
    basic.InvGammaRV: lambda rng, shape, scale, size: scale / rng.standard_gamma(shape, size),
    basic.MultinomialRV: lambda rng, n, p, size: rng.multinomial(n.astype(int), p, size),
    basic.StudentTRV: lambda rng, nu, loc, scale, size: loc + scale * rng.standard_t(nu, size),
    BetaClippedRV: _beta,
    TruncatedNormalRV: _truncated_normal,
}


def lower(tracer: Any, node: Any, arguments: list[Slot]) -> list[Slot] | None:
    """Record a draw. A batch member whose parameters are invalid gets NaN."""
    op, (generator, size, *parameters) = node.op, arguments
    if size.varies or generator.varies:
        return None
    tracer.fill_in(parameters)
    rng, ndim = generator.value, tracer.batch_ndim
    sampler = SAMPLERS.get(type(op), op.rng_fn)
    if size.value is None:
        stacks = [
            s.shape[: len(s.shape) - n] for s, n in zip(parameters, op.ndims_params, strict=True)
        ]
        stack = np.broadcast_shapes(*stacks)
    else:
        stack = tuple(size.value.tolist())
    varies = [slot.varies for slot in parameters]
    dtype = working_dtype(node.outputs[1].type.dtype)
    dtypes = [working_dtype(variable.type.dtype) for variable in node.inputs[2:]]
    # Samplers of the user's own, and some of PyMC's, take no more axes than they were built with.
    vectorised = type(op) in SAMPLERS or type(op).__module__ == basic.__name__

    def draw(values: list[np.ndarray], members: np.ndarray) -> np.ndarray:
        """Return draws for some members along the first axis."""
        if vectorised and len(members) > 1:
            own = [v[members] if flag else v[None] for v, flag in zip(values, varies, strict=True)]
            try:
                return np.asarray(sampler(rng, *own, (len(members), *stack)))
            except ValueError:
                return _joined([draw(values, half) for half in np.array_split(members, 2)])
        if len(members) > 1:
            if not any(varies) and not op.ndim_supp and type(op).__module__.startswith("pymc."):
                return np.asarray(sampler(rng, *values, (len(members), *stack)))
            return _joined([draw(values, one) for one in members[:, None]])
        own = [v[members[0], ...] if flag else v for v, flag in zip(values, varies, strict=True)]
        try:
            return np.asarray(sampler(rng, *own, None if size.value is None else stack))[None]
        except ValueError:
            if dtype != "float64" or not any(varies):
                raise
            support = node.outputs[1].type.shape[len(stack) :]
            return np.full((1, *stack, *(n or 1 for n in support)), np.nan)

    def apply(members: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        batch, values = members.shape, []
        for array, flag, own in zip(arrays, varies, dtypes, strict=True):
            core = array.shape[: array.ndim - ndim]
            flat = expanded(array, core + batch).reshape(*core, members.size) if flag else None
            value = array.reshape(core) if flat is None else np.moveaxis(flat, -1, 0)
            values.append(value.astype(own, copy=False))
        draws = draw(values, np.arange(members.size)).astype(dtype, copy=False)
        return np.ascontiguousarray(np.moveaxis(draws, 0, -1)).reshape(draws.shape[1:] + batch)

    kernel = Kernel(apply, passes=30, calls=10) if vectorised else Kernel(apply, cost=20_000)
    # A new slot for the generator, or the next draw would be merged with this one.
    return [constant(rng), tracer.call(kernel, [tracer.members, *parameters], op, exact=True)]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    shape = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    return np.concatenate([expanded(part, (len(part), *shape)) for part in parts])
