"""What a suite is told, and how it goes through its cases."""

import traceback
from dataclasses import dataclass

from pymc_laplace import LaplaceError
from tests.benchmarks import measure
from tests.benchmarks.report import Row


@dataclass(frozen=True)
class Options:
    quick: bool = False
    only: tuple[str, ...] = ()
    #: The longest that a peer may sample, in place of each suite's own ceiling.
    peer_seconds: float | None = None
    fit_seconds: float = 120

    def size(self, full, quick):
        return quick if self.quick else full

    def time(self, call, budget=1.0):
        """Return the median seconds of a call, repeated while the budget lasts, and its result."""
        return measure.median_time(call, self.size(budget, 0))

    def deadline(self):
        """Return a context that stops one of our fits if it takes too long."""
        return measure.deadline(self.fit_seconds)

    def chosen(self, names):
        if unknown := set(self.only) - set(names):
            raise SystemExit(f"No case {sorted(unknown)}; choose from {', '.join(names)}.")
        return list(self.only or names)

    def each(self, cases):
        """Yield the rows of the chosen cases; one that does not finish is a missed target."""
        for name in self.chosen(cases):
            try:
                yield from cases[name](self)
            except LaplaceError as error:
                yield _failure(name, "refused", error)
            except measure.Unfinished as error:
                yield _failure(name, "stopped", error)
            except Exception as error:
                if self.quick:
                    raise
                # A long suite should not lose its other cases.
                traceback.print_exc()
                yield _failure(name, type(error).__name__, error)


def _failure(name, outcome, error):
    return Row(name, outcome, target="fits", met=False, note=str(error)[:160])
