"""A blueprint as JSON's plain data, and back. Only the classes listed here can be made."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.columns import as_label
from pymc_laplace.data.encoding import Encoding, Slopes
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.smooth import Smooth
from pymc_laplace.data.table import Combination, Request
from pymc_laplace.data.terms import Part, Product
from pymc_laplace.models.blueprint import Blueprint, Grouping
from pymc_laplace.models.links import Link, link_named

# The names of these classes and of their fields are part of the file format.
_RECORDS = (Blueprint, Grouping, Encoding, Product, Part, Smooth, Slopes, Request)
_MAKERS: dict[str, Any] = {
    **{record.__name__: record for record in _RECORDS},
    "Link": link_named,
    "Combination": Combination,
    "Expression": lambda text, columns, state: Expression(text, columns, state, trusted=False),
    "labels": lambda values: pd.Index(list(values)),
    "array": lambda values, shape: np.array(values, dtype=np.float64).reshape(shape),
    "dict": lambda items: dict(items),
    "list": lambda values: list(values),
}


def to_plain(value: Any) -> Any:
    """Return a tuple as a list, and anything else that JSON lacks as a dict with its "type"."""

    def tagged(kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, **{name: to_plain(field) for name, field in fields.items()}}

    match value:
        case None | str() | int() | float():
            return value
        case np.generic():
            return value.item()
        case tuple():
            return [to_plain(item) for item in value]
        case list():
            return tagged("list", values=tuple(value))
        case dict():
            return tagged("dict", items=tuple(value.items()))
        case pd.Index():
            return {"type": "labels", "values": [as_label(label) for label in value.tolist()]}
        case np.ndarray():
            return {"type": "array", "values": value.ravel().tolist(), "shape": list(value.shape)}
        case Link():
            return tagged("Link", name=value.name)
        case Combination():
            return tagged("Combination", columns=value.columns)
        case Expression():
            return tagged("Expression", text=value.text, columns=value.columns, state=value.state)
    names = [field.name for field in dataclasses.fields(value) if field.name != "snapshot"]
    return tagged(type(value).__name__, **{name: getattr(value, name) for name in names})


def from_plain(data: Any) -> Any:
    """Undo `to_plain`."""
    if isinstance(data, list):
        return tuple(map(from_plain, data))
    if isinstance(data, dict):
        fields = {name: from_plain(field) for name, field in data.items() if name != "type"}
        return _MAKERS[data["type"]](**fields)
    return data


def is_close(first: Any, second: Any) -> bool:
    """Compare plain data, allowing for the rounding of another machine."""
    if isinstance(first, dict) and isinstance(second, dict):
        if first.get("type") == second.get("type") == "array":
            a, b = (np.array(side["values"]) for side in (first, second))
            return a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-9 * np.abs(a).max(initial=0))
        return first.keys() == second.keys() and all(is_close(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        is_paired = len(first) == len(second)
        return first == second or (is_paired and all(map(is_close, first, second)))
    if isinstance(first, float) and isinstance(second, float):
        return bool(np.isclose(first, second, rtol=1e-9, atol=1e-13))
    return first == second
