"""Read one column as numbers or as levels, and say what is wrong when it is neither."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

# Each level of a predictor costs a dense column and a coefficient.
MAX_TEXT_LEVELS = 100
# So many levels can be genuine in a table of any length.
_FEW_LEVELS = 10

_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_TIME_KINDS = {"date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"}
_NUMBER = r"[-+−(]?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\s?[-%$€£)]?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?:\d{{1,4}}[-/. ](?:\d{{1,2}}|{_MONTH})[-/. ]\d{{1,4}}|{_MONTH} \d{{1,2}},? \d{{4}})"
    r"(?:[ T].*)?"
)
# What pandas, R and databases call row numbers and keys.
_ID_NAME = r"(?i:unnamed: \d+|row_?names?|(?:.*[ _.])?id)|.*[a-z]I[dD]"
_AS_NAN: dict = {"na_value": np.nan}
_FILL_IN = "Fill in the values or drop those rows."
_AS_CATEGORY = "If these are meant as categories, say so with .astype('category')."


def examples(values: Iterable, most: int = 5) -> str:
    """List the first few values for a message."""
    shown = pd.Index(list(values), dtype=object).tolist()
    shown = [value.item() if isinstance(value, np.generic) else value for value in shown]
    return ", ".join(map(repr, shown[:most])) + (", ..." if len(shown) > most else "")


def describe_labels(y: pd.Series) -> str:
    """Name y for a message, with its column if it has one."""
    return f"y (column {y.name!r})" if isinstance(y.name, str) and y.name != "y" else "y"


def is_categorical(column: pd.Series) -> bool:
    """Tell whether the user has declared the column to hold categories."""
    return isinstance(column.dtype, pd.CategoricalDtype)


def is_numeric(column: pd.Series) -> bool:
    """Tell whether the column holds real numbers or booleans, whatever its dtype."""
    return column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) in _NUMBER_KINDS


def is_discrete(column: pd.Series) -> bool:
    """Tell whether a column will be read as levels rather than as numbers."""
    return is_categorical(column) or not is_numeric(column)


def refuse_rows(bad: np.ndarray, index: pd.Index, problem: str, remedy: str) -> None:
    """Raise an error that names the rows flagged in `bad`, if there are any."""
    if bad.any():
        count = int(bad.sum())
        rows = examples(index[bad][:6])
        where = f"row {rows}" if count == 1 else f"{count} rows: {rows}"
        stop = "" if where.endswith("...") else "."
        raise ValueError(f"{problem} in {where}{stop} {remedy}")


def require_finite(values: np.ndarray, index: pd.Index, what: str) -> None:
    """Refuse NaN and infinities."""
    refuse_rows(~np.isfinite(values), index, f"{what} is missing or infinite", _FILL_IN)


def require_present(column: pd.Series, what: str) -> None:
    """Refuse missing values."""
    refuse_rows(column.isna().to_numpy(), column.index, f"{what} is missing", _FILL_IN)


def to_numbers(column: pd.Series, what: str) -> np.ndarray:
    """Return the column as finite floats."""
    if is_categorical(column):
        column = column.astype(object)
    if not is_numeric(column):
        raise ValueError(
            f"{what} must be numeric, but holds {examples(column.dropna().unique()[:6])}. "
            "Convert it, for example with pd.to_numeric."
        )
    missing = {} if isinstance(column.dtype, np.dtype) and column.dtype != object else _AS_NAN
    values = column.to_numpy(dtype=np.float64, **missing)
    require_finite(values, column.index, what)
    return values


def find_levels(column: pd.Series, what: str) -> pd.Index:
    """Return the values that occur: in a categorical's own order, otherwise sorted."""
    require_present(column, what)
    if is_categorical(column):
        return pd.Index(column.cat.remove_unused_categories().cat.categories.tolist())
    values = column.unique().tolist()
    text = [value for value in values if isinstance(value, str)]
    if 0 < len(text) < len(values):
        other = next(value for value in values if not isinstance(value, str))
        raise ValueError(
            f"{what} mixes text, such as {text[0]!r}, with values such as {other!r}. "
            "Convert it to one type."
        )
    _refuse_misspellings(column, text, what)
    return pd.Index(sorted(values), tupleize_cols=False)


def find_predictor_levels(column: pd.Series, what: str, rows: int) -> pd.Index:
    """Return a predictor's levels, unless it only looks categorical by accident.

    `column` may be an extract that has every level of a column of `rows` rows.
    """
    if is_categorical(column):
        return find_levels(column, what)
    kind = pd.api.types.infer_dtype(column)
    if kind == "complex":
        raise ValueError(f"Complex data not supported: {what} must hold real numbers.")
    text = [str(value) for value in column.dropna().unique()]
    if kind in _TIME_KINDS or _mostly(_DATE, text):
        raise ValueError(
            f"{what} holds dates or times ({examples(text, 2)}). Convert them to a number, such "
            "as days since a start, or to a category, such as the month."
        )
    # Counts with an open last class, such as 0, 1, 2 and 3+, are levels.
    is_open_ended = len(text) <= _FEW_LEVELS and any(re.fullmatch(r"\d+\+", t) for t in text)
    is_open_ended &= all(re.fullmatch(r"\d+\+?", value) for value in text)
    if _mostly(_NUMBER, text) and not is_open_ended:
        odd = np.array(text, dtype=object)[pd.isna(pd.to_numeric(text, errors="coerce"))]
        raise ValueError(
            f"{what} holds numbers read as text ({examples(odd if len(odd) else text, 3)}). "
            "Convert it with pd.to_numeric, or read the file with the right decimal=, thousands= "
            f"and na_values=. {_AS_CATEGORY}"
        )
    if len(text) > min(MAX_TEXT_LEVELS, max(_FEW_LEVELS, rows // 2)):
        raise ValueError(
            f"{what} has at least {len(text)} different values in {rows} rows "
            f"({examples(text, 3)}), so it looks like an ID or free text. Drop it, or pass it as "
            f"groups= if rows share its values. {_AS_CATEGORY}"
        )
    return find_levels(column, what)


def warn_if_id(frame: pd.DataFrame, names: Iterable[str]) -> None:
    """Warn of a numeric predictor that is named like an ID; its values alone cannot show that."""
    for name in names:
        if re.fullmatch(_ID_NAME, name) and frame[name].nunique() > _FEW_LEVELS:
            warn(
                f"Column {name!r} looks like an ID or a row number, but is used as a numeric "
                "predictor. Drop it, or pass it as groups= if rows share its values. If it is a "
                "measurement, rename it."
            )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line."""
    package = str(Path(__file__).parents[1])
    warnings.warn(message, category, skip_file_prefixes=(package,), stacklevel=2)


def to_codes(column: pd.Series, levels: pd.Index, what: str) -> np.ndarray:
    """Return each row's position in `levels`, or -1 for a value that is not among them."""
    codes, values = pd.factorize(column)
    refuse_rows(codes < 0, column.index, f"{what} is missing", _FILL_IN)
    # As objects, so that values match as they do in Python: 1, 1.0 and True are one level.
    position = {as_label(level): code for code, level in enumerate(levels.tolist())}
    found = [position.get(as_label(value), -1) for value in values.tolist()]
    return np.array(found, dtype=np.int64)[codes]


def as_label(level: object) -> str | int | float:
    """Return a level as a file holds it: dates, intervals and the like become text."""
    level = level.item() if isinstance(level, np.number | np.bool_) else level
    return level if isinstance(level, str | int | float) else str(level)


def refuse_lookalikes(unseen: Iterable, levels: pd.Index, what: str) -> None:
    """Refuse a new level that is probably a known one, in another type or spelling."""
    known = {_plain(str(level)): level for level in levels.tolist()}
    for value in unseen:
        if (key := _plain(str(value))) in known:
            raise ValueError(
                f"{what} has the value {examples([value])}, which the model knows as "
                f"{known[key]!r}. Give it the same type and spelling."
            )


def as_coordinate(levels: pd.Index) -> np.ndarray:
    """Return labels that netCDF can hold: anything but numbers and booleans becomes text."""
    if levels.dtype.kind in "biuf":
        return levels.to_numpy()
    return np.array([str(level) for level in levels])


def _mostly(pattern: str, text: list[str]) -> bool:
    # A thousand values show what a column holds.
    matches = [re.fullmatch(pattern, value.strip()) is not None for value in text[:1000]]
    return sum(matches) > len(matches) / 2


def _plain(text: str) -> str:
    """Strip the differences that a reader would not see, or would take for a slip."""
    visible = "".join(filter(str.isprintable, " ".join(text.split())))
    return unicodedata.normalize("NFKC", visible).casefold().rstrip(". ")


def _refuse_misspellings(column: pd.Series, text: list[str], what: str) -> None:
    spellings: dict[str, list[str]] = {}
    for value in text:
        spellings.setdefault(_plain(value), []).append(value)
    if "" in spellings:
        blank = column.isin(spellings[""]).to_numpy(dtype=bool)
        refuse_rows(blank, column.index, f"{what} is blank", _FILL_IN)
    for variants in spellings.values():
        if len(variants) > 1:
            raise ValueError(
                f"{what} has values that differ only in case, spacing or spelling: "
                f"{examples(variants)}. Unify them, for example with .str.strip().str.lower(). "
                "If they do differ, say so with .astype('category')."
            )
