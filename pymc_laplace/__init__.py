"""Fast Laplace approximations for PyMC that measure and correct their own error."""

from pymc_laplace.errors import LaplaceError, LaplaceWarning

__all__ = ["LaplaceError", "LaplaceWarning"]
