"""Parse a formula: formulaic's terms, with lme4's group terms, mgcv's `s()` and R's `offset()`."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pymc_laplace.data.expression import Aliases, Expression
from pymc_laplace.data.table import Combination, require_columns

# The number of knots of a smooth, as in mgcv.
_KNOTS = 10


@dataclass(frozen=True)
class Terms:
    """A sum of terms. Each is a product of factors, or of a number and factors."""

    products: tuple[tuple[Expression | float, ...], ...]
    intercept: bool

    @property
    def factors(self) -> list[Expression]:
        """The factors of all the terms."""
        return [f for product in self.products for f in product if isinstance(f, Expression)]


@dataclass(frozen=True)
class GroupTerm:
    """`(terms | columns)`, or with `||` if the terms' effects are not correlated."""

    columns: tuple[str, ...]
    terms: Terms
    correlated: bool

    @property
    def name(self) -> str:
        """The grouping factor's name."""
        return ":".join(self.columns)

    @property
    def source(self) -> str | Combination:
        """Where a table has the factor."""
        return Combination(self.columns) if len(self.columns) > 1 else self.columns[0]


@dataclass(frozen=True)
class Formula:
    """A parsed `response ~ terms`."""

    arguments: dict[str, Any]  # "y", and any "trials" and "offset": a column or an expression
    terms: Terms
    smooths: tuple[tuple[Expression, int], ...]  # with their numbers of knots
    groups: tuple[GroupTerm, ...]

    @property
    def factors(self) -> list[Expression]:
        """The factors of the ordinary terms and of the varying slopes."""
        return [f for terms in (self.terms, *(g.terms for g in self.groups)) for f in terms.factors]

    @property
    def columns(self) -> list[str]:
        """The columns that are predictors."""
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    @property
    def categorical_columns(self) -> set[str]:
        """The columns that are declared categorical as `C(column)` or `C(column, ...)`."""
        return {name for f in self.factors if (name := f.categorical_column) is not None}


def parse_formula(text: str, available: list[str], reserved: list[str], intercept: bool) -> Formula:
    """Parse a formula in which `.` stands for the available columns that have no other role."""
    from formulaic.errors import FormulaicError

    try:
        formula = _Parser(text, available).formula(reserved, intercept)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula {text!r} cannot be read: {error}") from error
    sources = [*formula.arguments.values(), *formula.groups]
    needed = [name for source in sources for name in getattr(source, "columns", [source])]
    purpose = "the formula uses (put names with spaces or symbols in `backticks`)"
    require_columns(available, needed + formula.columns, purpose)
    if formula.terms.intercept and "Intercept" in formula.columns:
        raise ValueError("The formula has its own intercept. Drop or rename column 'Intercept'.")
    return formula


class _Parser:
    """Reads one formula, in which names that need backticks go by aliases."""

    def __init__(self, text: str, available: list[str]) -> None:
        self.text, self.available, self.aliases = text, available, Aliases(text)
        self.factors: dict[tuple[str, tuple], Expression] = {}

    def formula(self, reserved: list[str], intercept: bool) -> Formula:
        import formulaic

        code = self.aliases.text
        groups: list[GroupTerm] = []
        for start, bar, stop in reversed(list(self._find_group_terms())):
            groups = self._group_terms(code[start + 1 : bar], code[bar:stop]) + groups
            # A term that is taken out again, so that the signs around it still make sense.
            code = f"{code[:start]}_group_term_{code[stop + 1 :]}"
        taken = {*reserved, *(name for group in groups for name in group.columns)}
        sides = self._sides(code, [])
        special = [sides[0], *(f for t in sides[1] for f in t.factors if self._call(f, "offset"))]
        taken |= {name for factor in special for name in self._factor(factor).columns}
        if "." in code:
            sides = self._sides(code, [name for name in self.available if name not in taken])
        ordinary, smooths, offsets = [], [], []
        for term in sides[1]:
            first = term.factors[0]
            if len(term.factors) > 1 and any(map(self._is_special, term.factors)):
                raise ValueError(
                    f"In {self.text!r}, group terms, s() and offset() must be added on their own, "
                    "outside any interaction."
                )
            if call := self._call(first, "offset"):
                offsets += self._arguments(call, 1, "offset(values)")
            elif call := self._call(first, "s"):
                smooths.append(self._smooth(call))
                # Its straight part is not penalised, and so is an ordinary term.
                ordinary.append(formulaic.SimpleFormula.from_spec([self._as_term(call.args[0])])[0])
            elif first.expr != "_group_term_":
                ordinary.append(term)
        arguments = self._response(sides[0])
        if offsets:
            arguments["offset"] = self._source(" + ".join(offsets))
        terms = self._terms(formulaic.SimpleFormula(dict.fromkeys(ordinary)), intercept)
        return Formula(arguments, terms, tuple(smooths), tuple(groups))

    def _sides(self, code: str, free: list[str]) -> tuple[Any, Any]:
        import formulaic

        context = {"__formulaic_variables_available__": [self.aliases.alias(n) for n in free]}
        parsed = formulaic.Formula.from_spec(code, context=context)
        sides: list[Any] = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
        is_simple = all(isinstance(side, formulaic.SimpleFormula) for side in sides)
        if not is_simple or [len(term.factors) for term in sides[0]] != [1]:
            raise ValueError(
                f"The formula {self.text!r} must have the form 'response ~ terms', with any "
                "group terms in parentheses: (1 | group)."
            )
        return sides[0][0].factors[0], sides[1]

    def _find_group_terms(self) -> Iterator[tuple[int, int, int]]:
        """Yield the positions of each group term's parentheses and of its first bar."""
        from formulaic.parser.algos.tokenize import tokenize

        opened: list[list[int]] = []
        for token in tokenize(self.aliases.text):
            start: Any = token.source_start
            if token.token == "(":
                opened.append([start])
            elif token.token == ")" and opened and len(found := opened.pop()) > 1:
                yield found[0], found[1], start
            elif token.kind is token.Kind.OPERATOR and "|" in token.token and opened:
                opened[-1].append(self.aliases.text.index("|", start))

    def _group_terms(self, left: str, right: str) -> list[GroupTerm]:
        import formulaic

        terms = self._terms(formulaic.Formula.from_spec(f"1 + {left}"), True)
        factors = self._terms(formulaic.Formula.from_spec(right.lstrip("|")), False).products
        columns = [
            [f.text if f.is_column else f.categorical_column for f in Terms((p,), False).factors]
            for p in factors
        ]
        if not columns or any(None in names for names in columns):
            raise ValueError(
                f"In {self.text!r}, groups must be columns, as in (1 | a), (1 | a/b) or (1 | a:b)."
            )
        if not (terms.intercept or terms.products):
            raise ValueError(f"In {self.text!r}, a group term has nothing to vary.")
        return [GroupTerm(tuple(map(str, c)), terms, not right.startswith("||")) for c in columns]

    def _terms(self, parsed: Any, intercept: bool) -> Terms:
        products = [tuple(map(self._number_or_factor, t.factors)) for t in parsed if t.degree > 0]
        return Terms(tuple(products), intercept and any(term.degree == 0 for term in parsed))

    def _number_or_factor(self, factor: Any) -> Expression | float:
        if self._is_special(factor):
            raise ValueError(f"In {self.text!r}, s() and offset() cannot be inside a group term.")
        return float(factor.expr) if factor.eval_method.value == "literal" else self._factor(factor)

    def _factor(self, factor: Any) -> Expression:
        if factor.eval_method.value != "python":
            return Expression.column(self.aliases.names.get(factor.expr, factor.expr))
        call = self._call(factor, "offset") or self._call(factor, "cbind")
        return self._expression(ast.unparse(ast.Tuple(call.args)) if call else factor.expr)

    def _expression(self, code: str) -> Expression:
        """Return one object for each factor, so that it learns once."""
        expression = Expression.parse(self.aliases.restore(code), self.available)
        return self.factors.setdefault((expression.text, expression.columns), expression)

    def _source(self, code: str) -> str | Expression:
        expression = self._expression(code)
        return expression.text if expression.is_column else expression

    def _response(self, factor: Any) -> dict[str, Any]:
        if call := self._call(factor, "cbind"):
            successes, failures = self._arguments(call, 2, "cbind(successes, failures)")
            trials = self._source(f"({successes}) + ({failures})")
            return {"y": self._source(successes), "trials": trials}
        response = self._factor(factor)
        return {"y": response.text if response.is_column else response}

    def _smooth(self, call: ast.Call) -> tuple[Expression, int]:
        match call:
            case ast.Call(args=[x], keywords=[]):
                return self._expression(ast.unparse(x)), _KNOTS
            case ast.Call(args=[x], keywords=[ast.keyword("k", ast.Constant(int(k)))]) if k >= 4:
                return self._expression(ast.unparse(x)), k
        raise ValueError(f"In {self.text!r}, write a smooth as s(x), or s(x, k=20) with k over 3.")

    def _arguments(self, call: ast.Call, count: int, usage: str) -> list[str]:
        if len(call.args) != count or call.keywords:
            raise ValueError(f"In {self.text!r}, write {usage}.")
        return [ast.unparse(argument) for argument in call.args]

    def _is_special(self, factor: Any) -> bool:
        calls = (self._call(factor, name) for name in ("s", "offset"))
        return factor.expr == "_group_term_" or any(calls)

    @staticmethod
    def _as_term(node: ast.expr) -> str:
        code = ast.unparse(node)
        return code if isinstance(node, ast.Name) else f"{{{code}}}"

    @staticmethod
    def _call(factor: Any, name: str) -> ast.Call | None:
        """Return the factor's syntax tree if it is a call of this function."""
        is_code = factor.eval_method.value == "python"
        match ast.parse(factor.expr, mode="eval").body if is_code else None:
            case ast.Call(func=ast.Name(id=called)) as call if called == name:
                return call
        return None
