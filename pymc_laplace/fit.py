"""`laplace_fit` and the checks of its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.engine import fit_model


def laplace_fit(
    model: pm.Model | None = None,
    *,
    approximation: Literal["auto", "normal", "student_t"] = "auto",
    nu: float = 5,
    space: Literal["unconstrained", "original"] = "unconstrained",
    draws: int = 1000,
    chains: int = 4,
    initvals: Mapping[Any, Any] | None = None,
    var_names: Sequence[str] | None = None,
    latent: Sequence[str] | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    quiet: bool = False,
) -> xr.DataTree:
    """Draw from a model's posterior, starting from its Laplace approximation N(m, J⁻¹).

    Parameters
    ----------
    model : pymc.Model, optional
        A model whose free variables are all continuous. By default, the model context.
    approximation : {"auto", "normal", "student_t"}
        ``"auto"`` measures the normal approximation's error and corrects it, looks for other
        modes, and integrates random effects out. The others are the textbook approximations.
    nu : float
        Degrees of freedom of ``"student_t"``, whose scale matrix is J⁻¹.
    space : {"unconstrained", "original"}
        Approximate on PyMC's transformed space, Jacobian included, or without transforms.
    draws, chains : int
        The posterior has `chains` rows of `draws` draws.
    initvals : dict, optional
        Where the search for the mode starts, by variable name.
    var_names : list of str, optional
        The variables to keep. By default, all free variables and Deterministics.
    latent : list of str, optional
        The variables to integrate out by an inner Laplace approximation. By default ``"auto"``
        finds them and the other approximations integrate none.
    random_seed : int or numpy.random.Generator, optional
        Makes the draws reproducible.
    progressbar : bool
        Show a bar once a fit has taken a second.
    quiet : bool
        Show neither the bar nor the line that says what was done.

    Returns
    -------
    xarray.DataTree
        ``posterior``, ``observed_data`` and ``constant_data`` as from `pymc.sample`, and ``fit``
        with m, J⁻¹, the log evidence and the diagnostics.

    Raises
    ------
    LaplaceError
        If the posterior has no usable mode, or ``"auto"`` cannot reach it within its budget.

    Warns
    -----
    LaplaceWarning
        If ``"normal"`` or ``"student_t"`` is a poor approximation.
    """
    _check_options(approximation, space, nu, draws, chains)
    return fit_model(
        pm.modelcontext(model),
        approximation=approximation,
        nu=nu,
        space=space,
        draws=draws,
        chains=chains,
        initvals=initvals,
        var_names=_as_list(var_names),
        latent=_as_list(latent),
        random_seed=random_seed,
        progressbar=progressbar,
        quiet=quiet,
    )


def _as_list(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]


def _check_options(approximation: str, space: str, nu: float, draws: int, chains: int) -> None:
    if approximation not in ("auto", "normal", "student_t"):
        raise ValueError(
            f"approximation is {approximation!r}; use 'auto', 'normal' or 'student_t'."
        )
    if space not in ("unconstrained", "original"):
        raise ValueError(f"space is {space!r}; use 'unconstrained' or 'original'.")
    if not 0 < nu < np.inf:
        raise ValueError(f"nu is {nu!r}; use a positive, finite number.")
    for name, count in (("draws", draws), ("chains", chains)):
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} is {count!r}; use a whole number of at least 1.")
