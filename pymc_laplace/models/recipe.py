"""What a builder was asked for, and the blueprint that it learns from a table."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from pymc_laplace.data import columns as read
from pymc_laplace.data.containers import column_names
from pymc_laplace.data.encoding import learn_encoding
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.formula import Formula, Terms, parse_formula
from pymc_laplace.data.table import Request, Table, make_request
from pymc_laplace.data.terms import require_row_by_row
from pymc_laplace.models.blueprint import Blueprint, Grouping, smooth_stem
from pymc_laplace.models.links import Link


@dataclass(frozen=True)
class Recipe:
    """What the user asked for, before any row has been read."""

    link: Link
    request: Request
    formula: Formula | None
    # Whether something absorbs a constant: an intercept, the cutpoints or the classes' means.
    intercept: bool
    baseline: Any
    earlier: Blueprint | None = None  # of a fit that the new rows continue

    def predictors(self, available: list[str]) -> list[str]:
        """Return the columns that are predictors."""
        if self.formula is not None:
            return self.formula.columns
        taken = set(self.request.named_columns)
        return [name for name in available if name not in taken]

    def learn(self, table: Table, rows: int) -> Blueprint:
        """Learn from a table that has every label and level of data with this many rows."""
        if rows == 0:
            raise ValueError("The data have no rows.")
        if isinstance(offset := self.request.arguments.get("offset"), Expression):
            require_row_by_row(offset, table.X)
        columns = self.predictors(column_names(table.X))
        groups = tuple(
            Grouping(name, read.find_levels(column, f"Group {name!r}"))
            for name, column in table.groups.items()
        )
        sources, terms = self.request.without_values(), self._terms(columns)
        if self.earlier is not None:
            return self._continue(self.earlier, groups, sources, terms)
        classes = self._classes(table)
        if self.baseline is not None and self.baseline not in classes.tolist():
            raise ValueError(
                f"baseline={self.baseline!r} is not a class of y: {read.examples(classes, 12)}."
            )
        baseline = 0 if self.baseline is None else classes.tolist().index(self.baseline)
        encoding = learn_encoding(table.X, columns, self.formula, self.intercept, rows)
        stems = pd.Index([g.dim for g in groups] + [smooth_stem(s) for s in encoding.smooths])
        if stems.has_duplicates:
            raise ValueError(
                "Two groups or smooths would both name their variables "
                f"{stems[stems.duplicated()][0]!r}. Rename a column."
            )
        intercept = self.intercept and not (self.link.is_ordinal or self.link.is_generative)
        return Blueprint(self.link, classes, baseline, encoding, intercept, groups, sources, terms)

    def _terms(self, columns: list[str]) -> tuple[str, ...]:
        def written(terms: Terms) -> list[str]:
            return ["1"] * terms.intercept + [":".join(map(str, p)) for p in terms.products]

        if (formula := self.formula) is None:
            return tuple(sorted(["1"] * self.intercept + columns))
        smooths = [f"s({x}, k={knots})" for x, knots in formula.smooths]
        slopes = [
            f"({' + '.join(written(g.terms))} {'|' if g.correlated else '||'} {g.name})"
            for g in formula.groups
            if g.terms.products
        ]
        return tuple(sorted(written(formula.terms) + smooths + slopes))

    def _classes(self, table: Table) -> pd.Index:
        if "trials" not in table.arguments:
            return _find_classes(table.arguments["y"], self.link)
        if self.baseline is not None:
            raise ValueError("With trials=, y counts successes, so there is no baseline= to name.")
        return pd.Index([0, 1])

    def _continue(
        self, earlier: Blueprint, groups: tuple[Grouping, ...], sources: Request, terms: tuple
    ) -> Blueprint:
        """Keep all that the earlier fit learnt, so that its coefficients keep their meaning."""
        baseline = earlier.outcomes[0]
        asked = baseline if self.baseline is None else self.baseline
        for what, new, old in [
            ("link", self.link.name, earlier.link.name),
            ("terms", terms, earlier.terms),
            ("groups", sorted(sources.groups), sorted(earlier.sources.groups)),
            ("baseline", read.as_label(asked), read.as_label(baseline)),
        ]:
            if new != old:
                raise ValueError(
                    f"prior= is a fit with {what} {old!r}, but this model has {new!r}. A new batch "
                    "of rows needs the same model."
                )
        typed = {factor.text for factor in self.formula.factors} if self.formula else set()
        for factor in earlier.encoding.expressions + [
            s.expression for s in earlier.encoding.smooths
        ]:
            factor.trusted = factor.text in typed
        found = {group.name: group.levels for group in groups}
        merged = []
        for group in earlier.groups:
            levels, what = found[group.name], f"Group {group.name!r}"
            new_levels = levels[read.to_codes(levels.to_series(), group.levels, what) < 0]
            read.refuse_lookalikes(new_levels, group.levels, what)
            merged.append(Grouping(group.name, pd.Index([*group.levels, *new_levels])))
        return replace(earlier, groups=tuple(merged), sources=sources)


def make_recipe(
    X: Any, y: Any, link: Link, intercept: bool, baseline: Any, **row_arguments: Any
) -> Recipe:
    """Interpret (X, y), which may also be (formula, frame)."""
    if not isinstance(X, str):
        if y is None:
            raise ValueError("y is None. Give one label per row, or the name of a column of X.")
        return Recipe(link, make_request(X, y=y, **row_arguments), None, intercept, baseline)
    request = make_request(y, **row_arguments)
    if not hasattr(request.X, "columns"):
        raise TypeError(f"A formula must be followed by a data frame, not {type(y).__name__}.")
    available = [str(name) for name in request.X.columns]
    formula = parse_formula(X, available, request.named_columns, intercept)
    groups = {term.name: term.source for term in formula.groups}
    if twice := {*formula.arguments} & {*request.arguments} or {*groups} & {*request.groups}:
        raise ValueError(
            f"{read.examples(twice)} is given both in the formula and as an argument. Keep one."
        )
    if "trials" in formula.arguments and not link.is_binary:
        raise ValueError("cbind() counts two classes. Use logistic_model or probit_model.")
    if "offset" in formula.arguments and link.by_class:
        raise ValueError("offset() needs a single linear predictor, which this model lacks.")
    if link.is_generative and (formula.groups or formula.smooths):
        raise ValueError("A generative model takes neither group terms nor s().")
    if link.is_ordinal and not formula.terms.intercept:
        raise ValueError("An ordinal model's cutpoints are its intercepts. Leave out 0 + or - 1.")
    request = Request(request.X, formula.arguments | request.arguments, groups | request.groups)
    return Recipe(link, request, formula, formula.terms.intercept, baseline)


def _find_classes(y: pd.Series, link: Link) -> pd.Index:
    what = read.describe_labels(y)
    classes = read.find_levels(y, what)
    is_float = classes.dtype.kind == "f" and not read.is_categorical(y)
    if is_float and len(fractions := classes[classes % 1 != 0]):
        raise ValueError(
            f"{what} holds probabilities or continuous values ({read.examples(fractions, 3)}), not "
            "class labels. For proportions, pass the counts of successes as y, with trials=."
        )
    if len(classes) < 2:
        raise ValueError(
            f"{what} has only one class, {read.examples(classes)}. A fit needs two or more."
        )
    is_ordered = read.is_categorical(y) and y.cat.ordered
    if len(classes) > 2 and link.is_binary:
        raise ValueError(
            f"{what} has {len(classes)} classes ({read.examples(classes)}), but this model is "
            "binary. Use softmax_model or ordinal_model, or trials= if y counts successes."
        )
    is_sorted = classes.dtype.kind in "biuf" and classes.is_monotonic_increasing
    if link.is_ordinal and not (is_ordered or is_sorted):
        raise ValueError(
            f"{what} has labels with no order ({read.examples(classes)}). List them from lowest "
            "to highest, as in pd.Categorical(y, ['low', 'medium', 'high'], ordered=True)."
        )
    if link.by_class and not link.is_generative and is_ordered and len(classes) > 2:
        read.warn(
            f"{what} is an ordered categorical, and softmax_model ignores its order. ordinal_model "
            "uses it, with one slope for all the classes. To keep softmax, use .cat.as_unordered()."
        )
    return classes
