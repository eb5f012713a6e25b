"""The package's error and warning."""


class LaplaceError(RuntimeError):
    """The model has no posterior that `laplace_fit` can stand behind."""


class LaplaceWarning(UserWarning):
    """An approximation that was asked for by name is far from the posterior."""
