"""Run benchmark suites and rewrite their tables in docs/benchmarks.md."""

import argparse
import importlib
import logging
import sys
import traceback

from tests.benchmarks import report
from tests.benchmarks.suite import Options

SUITES = (
    "extras",
    "exact",
    "nuts",
    "gallery",
    "fields",
    "bambi",
    "calibration",
    "workflow",
    "calls",
    "groups",
    "studies",
    "large",
    "dask",
)


def run_suite(name, options):
    print(f"\n== {name}", flush=True)
    try:
        suite = importlib.import_module(f"tests.benchmarks.{name}_suite")
    except ModuleNotFoundError as error:
        print(f"Skipped: {error.name} is not installed. See docs/benchmarks.md.")
        return
    logging.getLogger("pymc").setLevel(logging.ERROR)
    rows = []
    for row in suite.run(options):
        print(row, flush=True)
        rows.append(row)
    if not options.quick and not options.only:
        report.publish(name, suite.__doc__, rows, suite.PACKAGES)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; writes nothing")
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="CASE", help="cases of one suite; writes nothing"
    )
    parser.add_argument(
        "--peer-seconds", type=float, metavar="S", help="the longest that a peer may sample"
    )
    parser.add_argument(
        "--fit-seconds",
        type=float,
        default=Options.fit_seconds,
        metavar="S",
        help="when one of our fits is given up",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {sorted(unknown)}; choose from {', '.join(SUITES)}")
    if arguments.only and len(arguments.suites) != 1:
        parser.error("--only needs exactly one suite")
    options = Options(
        arguments.quick, tuple(arguments.only), arguments.peer_seconds, arguments.fit_seconds
    )
    crashed = []
    for name in arguments.suites or SUITES:
        try:
            run_suite(name, options)
        except Exception:
            # A long run should not lose its other suites.
            traceback.print_exc()
            crashed.append(name)
    if crashed:
        sys.exit(f"These suites crashed, and their tables are unchanged: {', '.join(crashed)}")


if __name__ == "__main__":
    main()
