"""Find the free variables that are left out of the fit and drawn afterwards."""

from typing import Any

import pymc as pm
from pymc.distributions.continuous import TruncatedNormalRV
from pytensor.graph.traversal import ancestors

from pymc_laplace.compat import has_own_transform
from pymc_laplace.errors import LaplaceError


def find_leaves(model: pm.Model) -> list[Any]:
    """Return the variables that no data or potential depends on, and that are not worth fitting.

    These are discrete variables, such as the missing values of a count, with their descendants,
    and latent truncated normals, such as a probit's `z`. Their densities integrate to one.
    """
    discrete = [rv for rv in model.free_RVs if not rv.type.dtype.startswith("float")]
    truncated = [rv for rv in model.free_RVs if isinstance(rv.owner.op, TruncatedNormalRV)]
    if not discrete and not truncated:
        return []
    free = set(model.free_RVs)
    parents = {rv: free.intersection(ancestors(rv.owner.inputs)) for rv in model.basic_RVs}
    # A transform of the user's own, such as `ordered`, changes the distribution like a potential.
    anchors = model.observed_RVs + [rv for rv in free if has_own_transform(model, rv)]
    siblings = [output for rv in anchors for output in rv.owner.outputs]
    used = set(ancestors(siblings + model.potentials))
    if needed := [rv.name for rv in discrete if rv in used]:
        raise LaplaceError(
            f"{', '.join(needed)}: a discrete free variable that the data depend on has no "
            "gradient or curvature. Marginalise it (pm.Mixture, or pymc_extras.marginalize), or "
            "use pm.sample."
        )
    leaves = {rv for rv in free if rv in discrete or not parents[rv].isdisjoint(discrete)}
    used.update(*(parents[rv] for rv in free - leaves))
    leaves.update(rv for rv in truncated if rv not in used and parents[rv])
    if leaves == free:
        raise LaplaceError(
            "The model has no continuous parameter to fit: no data depend on its discrete "
            "variables. Use pm.sample_prior_predictive."
        )
    return [rv for rv in model.free_RVs if rv in leaves]
