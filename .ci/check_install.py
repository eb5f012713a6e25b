"""With no extras, a result saves and loads, and a missing extra says how to get it."""

import xarray as xr

import pymc_laplace as pml

assert "site-packages" in pml.__file__
result = pml.laplace_fit(pml.logistic_model([1.0, 2.0, 3.0, 4.0], ["no", "yes", "no", "yes"]))
result.to_netcdf("result.nc")
xr.testing.assert_equal(xr.load_datatree("result.nc"), result)

try:
    pml.LaplaceClassifier  # noqa: B018
except ImportError as error:
    assert "pip install" in str(error)
else:
    raise AssertionError("scikit-learn came without its extra")
