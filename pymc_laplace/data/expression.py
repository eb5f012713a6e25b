"""One factor of a formula, such as `log(income)`, evaluated from its syntax tree.

An expression that came from a file is evaluated only if it is made of columns, numbers, operators
and the listed functions, so that a stored result cannot run code.
"""

import ast
import builtins
import keyword
import operator
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data import functions


def _power(base: Any, exponent: Any) -> Any:
    # Python's whole numbers would grow without limit.
    both_whole = isinstance(base, int) and isinstance(exponent, int)
    return int(float(base) ** exponent) if both_whole and exponent >= 0 else base**exponent


_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: _power},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_QUOTED = re.compile(r"""`([^`]*)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")


class Aliases:
    """Stand-ins for the `backticked` names of a text, which Python's parser would alter."""

    def __init__(self, text: str) -> None:
        self.names: dict[str, str] = {}
        self._stem = "_column"
        while self._stem in text:
            self._stem += "_"
        self.text = _QUOTED.sub(lambda m: m[0] if m[1] is None else self.alias(m[1]), text)

    def alias(self, name: str) -> str:
        """Return a name that is safe in code: itself if it can be."""
        is_stable = unicodedata.normalize("NFKC", name) == name
        if name.isidentifier() and is_stable and not keyword.iskeyword(name):
            return name
        known = {column: alias for alias, column in self.names.items()}
        alias = known.get(name, f"{self._stem}{len(known)}_")
        self.names[alias] = name
        return alias

    def restore(self, code: str) -> str:
        """Put the backticked names back."""
        return re.sub(rf"{self._stem}\d+_", lambda m: f"`{self.names[m[0]]}`", code)


class Expression:
    """A column, or Python code over columns, with whatever its functions have learnt."""

    def __init__(
        self, text: str, columns: Sequence[str], state: dict | None = None, trusted: bool = True
    ) -> None:
        self.text, self.columns, self.trusted = text, tuple(columns), trusted
        self.state = {} if state is None else state

    @classmethod
    def column(cls, name: str) -> "Expression":
        """Refer to a column, whose name is never parsed."""
        return cls(name, [name])

    @classmethod
    def parse(cls, text: str, available: Sequence[str]) -> "Expression":
        """Read code, in which a name is a column unless it is only known as a function."""
        from formulaic.transforms import TRANSFORMS

        draft = cls(text, ())
        tree, aliases = draft._tree, draft._aliases
        # Python reads `µ` as `μ`.
        spelt = {unicodedata.normalize("NFKC", n): n for n in available} | {n: n for n in available}
        called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        local = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        known = {*TRANSFORMS, *functions.listed(), *dir(builtins)}
        columns = [name for node in ast.walk(tree) if (name := _quoted_column(node)) is not None]
        for node in names:
            name = aliases.names.get(node.id) or spelt.get(node.id, node.id)
            if id(node) in called and name not in known | local:
                raise ValueError(
                    f"The formula calls {name}(), which is not a known function. There are C() "
                    "for factors, s(), bs(), poly(), scale(), log(), I() and those of np."
                )
            is_function = id(node) in called or (name in known and name not in available)
            if not is_function and name not in local:
                columns.append(name)
        if isinstance(tree, ast.Name):
            return cls.column(columns[0] if columns else text)
        return cls(text, list(dict.fromkeys(columns)))

    def __repr__(self) -> str:
        return self.text

    @property
    def is_column(self) -> bool:
        """Whether it is nothing but a column."""
        return self.columns == (self.text,)

    @cached_property
    def is_listed(self) -> bool:
        """Whether it uses only columns, numbers, operators and the listed functions."""
        return self.is_column or self._is_listed(self._tree)

    @property
    def categorical_column(self) -> str | None:
        """The column that it declares categorical as `C(column, ...)`, if any."""
        match None if self.is_column else self._tree:
            case ast.Call(func=ast.Name(id="C" | "hashed"), args=[first, *_]):
                return self._column_of(first)
        return None

    @cached_property
    def factors(self) -> tuple[str, ...]:
        """Keys for the factors of a product such as `I(a * b**2)`; else its own key alone."""
        return (f"`{self.text}`",) if self.is_column else tuple(self._factors(self._tree))

    def evaluate(self, data: Mapping[str, pd.Series] | pd.DataFrame) -> Any:
        """Return its value on these rows. The first call is the one that functions learn from."""
        if self.is_column:
            return data[self.text]
        if not (self.trusted or self.is_listed):
            raise ValueError(
                f"The term {self.text} goes beyond the functions that a result can store, as it "
                "could run any code. Build the model again from its data, and pass model=."
            )
        try:
            # The caller names the column and row of any value that is not finite.
            with np.errstate(all="ignore"):
                return self._value(self._tree, data)
        except Exception as error:
            raise ValueError(f"{self.text} cannot be evaluated on these data: {error}") from error

    def summaries(self, data: Mapping[str, pd.Series] | pd.DataFrame) -> Iterator[str]:
        """Yield the calls and lookups within it that reduce many rows to fewer, as `x.mean()`."""
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call | ast.Subscript) and self._reads_rows(node):
                try:
                    value = self._value(node, data)
                except NameError:  # inside a lambda or a comprehension
                    continue
                is_array = isinstance(value, pd.Series | np.ndarray) and value.ndim == 1
                if np.isscalar(value) or (is_array and len(value) != len(data[self.columns[0]])):
                    yield self._aliases.restore(ast.unparse(node))

    @cached_property
    def _aliases(self) -> Aliases:
        return Aliases(self.text)

    @cached_property
    def _tree(self) -> ast.expr:
        try:
            return ast.parse(self._aliases.text.strip(), mode="eval").body
        except SyntaxError as error:
            raise ValueError(f"The term {self.text} cannot be read: {error.msg}.") from error

    @cached_property
    def _names(self) -> dict[str, str]:
        """The columns by their names in the syntax tree."""
        plain = {unicodedata.normalize("NFKC", name): name for name in self.columns}
        return plain | {name: name for name in self.columns} | self._aliases.names

    def _column_of(self, node: ast.AST) -> str | None:
        return self._names.get(node.id) if isinstance(node, ast.Name) else _quoted_column(node)

    def _reads_rows(self, node: ast.AST) -> bool:
        return any(self._column_of(part) is not None for part in ast.walk(node))

    def _is_listed(self, node: ast.AST | None) -> bool:
        if node is not None and self._column_of(node) is not None:
            return True
        match node:
            case ast.Constant():
                return True
            case ast.Name() | ast.Attribute():
                return ast.unparse(node) in functions.listed()
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return all(map(self._is_listed, parts)) and not self._reads_rows(node)
            case ast.Dict(keys=keys, values=parts):
                return all(map(self._is_listed, keys + parts)) and not self._reads_rows(node)
            case ast.UnaryOp(op=op, operand=part):
                return type(op) in _OPERATORS and self._is_listed(part)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return type(op) in _OPERATORS and self._is_listed(a) and self._is_listed(b)
            case ast.Call(func=func, args=args, keywords=keywords):
                name, parts = ast.unparse(func), [*args, *(named.value for named in keywords)]
                if name not in functions.listed():
                    if not (isinstance(func, ast.Attribute) and func.attr in functions.METHODS):
                        return False
                    name, parts = func.attr, [func.value, *parts]
                if name in functions.ONE_COLUMN and any(map(self._reads_rows, parts[1:])):
                    return False
                is_private = any((named.arg or "_").startswith("_") for named in keywords)
                return not is_private and all(map(self._is_listed, parts))
        return False

    def _value(self, node: ast.expr, data: Any) -> Any:
        def value(part: Any) -> Any:
            return self._value(part, data)

        if (column := self._column_of(node)) is not None:
            return data[column]
        match node:
            case ast.Constant():
                return node.value
            case ast.Name() | ast.Attribute() if ast.unparse(node) in functions.listed():
                return functions.listed()[ast.unparse(node)]
            case ast.Attribute(value=owner, attr=name):
                return getattr(value(owner), name)
            case ast.List(elts=parts):
                return [value(part) for part in parts]
            case ast.Tuple(elts=parts):
                return tuple(value(part) for part in parts)
            case ast.Dict(keys=keys, values=parts):
                return dict(zip(map(value, keys), map(value, parts), strict=True))
            case ast.Subscript(value=owner, slice=part):
                return value(owner)[value(part)]
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and value(part) for part in (lower, upper, step)))
            case ast.UnaryOp(op=op, operand=part) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(part))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(a), value(b))
            case ast.Call(func=func, args=args, keywords=keywords):
                name, options = ast.unparse(func), {k.arg or "": value(k.value) for k in keywords}
                if name in functions.LEARNING:
                    options["_state"] = self.state.setdefault(ast.unparse(node), {})
                function = functions.listed().get(name) or value(func)
                return function(*map(value, args), **options)
        return self._run(node, data)

    def _run(self, node: ast.expr, data: Any) -> Any:
        """Hand any other code to Python. Only a trusted expression has such code."""
        from formulaic.transforms import TRANSFORMS

        scope = TRANSFORMS | {name: data[column] for name, column in self._names.items()}
        return eval(compile(ast.Expression(node), "<formula>", "eval"), scope)

    def _factors(self, node: ast.expr) -> list[str]:
        match node:
            case ast.Call(func=ast.Name(id="I"), args=[inner]):
                return self._factors(inner)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="np"), attr="square"), args=[base]):
                return self._factors(base) * 2
            case ast.BinOp(a, ast.Mult(), b) if self._reads_rows(a) and self._reads_rows(b):
                return self._factors(a) + self._factors(b)
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=int(power))) if 2 <= power <= 9:
                return self._factors(base) * power
        column = self._column_of(node)
        return [self._aliases.restore(ast.unparse(node)) if column is None else f"`{column}`"]


def _quoted_column(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    return None
