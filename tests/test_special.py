import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from scipy import special, stats

from pymc_laplace.backend.special import log_ndtr


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA"])
def test_log_ndtr_and_two_derivatives_hold_in_both_tails(mode):
    x = pt.vector("x")
    value = log_ndtr(x)
    first = pytensor.grad(rewrite_pregrad(value.sum()), x)
    second = pytensor.grad(first.sum(), x)
    points = np.array([-1000, -40, -9, -1, 0, 1, 9, 30, 40, 1000.0])
    got = pytensor.function([x], [value, first, second], mode=mode)(points)

    ratio = np.exp(stats.norm.logpdf(points) - special.log_ndtr(points))
    curvature = -ratio * (points + ratio)
    # The reference cancels at -1000, where the asymptotic series is exact to rounding.
    curvature[0] = -1 + 1e-6 - 6e-12
    np.testing.assert_allclose(got[0], special.log_ndtr(points), rtol=1e-12)
    np.testing.assert_allclose(got[1], ratio, rtol=1e-9)
    np.testing.assert_allclose(got[2], curvature, rtol=1e-8)
