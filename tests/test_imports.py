"""A first fit loads no library that it can do without."""

import subprocess
import sys

FIRST_FIT = """
import sys
import pymc
import xarray
xarray.Dataset(coords={"draw": [0]})  # older versions load Dask here
before = set(sys.modules)
import pymc_laplace as pml
pml.laplace_fit(pml.logistic_model([53, 57, 63, 70, 70, 75], [1, 1, 0, 1, 0, 0]), quiet=True)
print(*(set(sys.modules) - before))
"""
# Each takes from a tenth of a second to a second.
SLOW = {"arviz", "arviz_stats", "bambi", "dask", "formulaic", "matplotlib.pyplot", "nutpie"}
SLOW |= {"scipy.interpolate", "scipy.optimize", "scipy.stats", "sklearn"}


def test_a_first_fit_imports_no_slow_library():
    loaded = set(subprocess.check_output([sys.executable, "-c", FIRST_FIT], text=True).split())
    assert "pymc_laplace" in loaded
    assert not loaded & SLOW
