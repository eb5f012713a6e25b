"""The functions that a formula's terms may use and still be stored in a result.

Each works row by row, or keeps what it learns as plain numbers, and none can reach a file or an
object's attributes.
"""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

_NUMPY = """abs absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil clip cos
cosh deg2rad e exp exp2 expm1 floor hypot inf log log10 log1p log2 logical_and logical_not
logical_or maximum minimum mod pi power rad2deg round sign sin sinh sqrt square tan tanh trunc
where"""
_FORMULAIC = "I log log10 log2 exp exp10 exp2 Treatment Poly Sum Helmert Diff"
_CONTRASTS = "treatment SAS sum helmert diff poly custom"

#: These learn from their first argument, and repeat it on new rows.
LEARNING = frozenset(["bs", "cc", "cr", "cs", "center", "scale", "standardize", "poly"])
#: Of a column, as in ``x.clip(0, 1)``.
METHODS = frozenset(["abs", "between", "clip", "isin", "round"])
#: Only the first argument of these may be a column.
ONE_COLUMN = LEARNING | {"C", "hashed", "isin"}


@dataclass(frozen=True)
class Categories:
    """What `C(...)` returns: values that are to be read as levels, and how to code them."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def _hashed(
    data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False
) -> Categories:
    """Put labels into buckets as formulaic's `hashed` does, whose result hides them."""
    codes, labels = pd.factorize(pd.Series(data))
    digests = (hashlib.md5(str(label).encode(), usedforsecurity=False) for label in labels)
    buckets = np.array([int(digest.hexdigest(), 16) % levels for digest in digests])
    return Categories(buckets[codes], contrasts, range(levels), spans_intercept)


@cache
def listed() -> dict[str, Any]:
    """Return the listed functions and constants by their dotted names."""
    from formulaic.transforms import TRANSFORMS

    return {
        **{name: TRANSFORMS[name] for name in [*_FORMULAIC.split(), *LEARNING]},
        **{f"np.{name}": getattr(np, name) for name in _NUMPY.split()},
        **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS.split()},
        "C": Categories,
        "hashed": _hashed,
        "abs": np.abs,
        "sqrt": np.sqrt,
    }
