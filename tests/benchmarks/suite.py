"""What a suite is told, and how it goes through its cases."""

from dataclasses import dataclass

from pymc_laplace import LaplaceError
from tests.benchmarks import measure
from tests.benchmarks.report import Row


@dataclass(frozen=True)
class Options:
    quick: bool = False
    only: tuple[str, ...] = ()

    def size(self, full, quick):
        return quick if self.quick else full

    def time(self, call, budget=3.0):
        """Return the median seconds of a call, repeated while the budget lasts, and its result."""
        return measure.median_time(call, self.size(budget, 0))

    def each(self, cases):
        """Yield the rows of the chosen cases; a refused fit is a missed target."""
        if unknown := set(self.only) - set(cases):
            raise SystemExit(f"No case {sorted(unknown)}; choose from {', '.join(cases)}.")
        for name in self.only or cases:
            try:
                yield from cases[name](self)
            except LaplaceError as error:
                yield Row(name, "refused", target="fits", met=False, note=str(error)[:160])
