"""The package's error and warning."""

from typing import Any


class LaplaceError(RuntimeError):
    """The model has no posterior that `laplace_fit` can stand behind.

    Attributes
    ----------
    result : xarray.DataTree or None
        The draws so far, where there are any. They failed the fit's checks: use them to find the
        trouble, not to report.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class LaplaceWarning(UserWarning):
    """A result is less accurate than the package's standard."""
