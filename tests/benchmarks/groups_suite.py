"""The default fit of `logistic_model(groups=...)`. Simulated data have four predictors and about 20
rows a group, or 10 for 100,000 groups. nutpie is stopped at ten times our time. In `lme4::InstEval`
the outcome is a rating above 3 and the predictor `service`, with crossed student (`s`) and lecturer
(`d`) effects. The R packages give point estimates, and their times leave out starting R and reading
the data. Memory is measured in a fresh process: "peak" is all of it, and "extra" is what the call
adds, which includes 4,000 draws of every effect unless `var_names` leaves them out.
"""

import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pymc_laplace as pml
from tests.benchmarks import measure, simulate
from tests.benchmarks.report import Row, describe_fit, duration, growth, memory, race, within_memory
from tests.benchmarks.sampler import Cap, default_fit, race_nuts
from tests.benchmarks.tables import load

PACKAGES = ("nutpie",)
MOST_GROWTH = 11


def builder(groups, rows_each=20):
    X, y, group = simulate.grouped(groups, rows_each * groups)
    return lambda: pml.logistic_model(X, y, groups=group)


def label(groups, rows_each=20):
    return f"{groups:,} groups, {rows_each * groups:,} rows"


def against_nuts(options):
    groups = options.size(5000, 20)
    yield race_nuts(label(groups), builder(groups), options, 10, Cap(10))[1]


def cost_of_groups(groups):
    # So that loading libraries is not counted as growth.
    default_fit(builder(20)())
    build = builder(groups)
    return measure.cost(lambda: default_fit(build()), describe_fit, budget=0)


def scaling(options):
    groups = options.size(5000, 30)
    (small, _), (large, how) = (
        measure.in_fresh_process(cost_of_groups, count) for count in (groups, 10 * groups)
    )
    name = label(10 * groups)
    time = growth(f"{name}: time", large.seconds, "a tenth", small.seconds, MOST_GROWTH)
    yield replace(time, note=how)
    size = growth(f"{name}: extra memory", large.extra, "a tenth", small.extra, MOST_GROWTH, memory)
    yield replace(size, note=f"peak {memory(large.peak)} and {memory(small.peak)}")


def cost_without_effects(groups, options):
    build = builder(groups, 10)
    with options.deadline():
        return measure.cost(
            lambda: default_fit(build(), var_names=["beta", "group_sd"]), describe_fit, budget=0
        )


def many(options):
    groups = options.size(100_000, 50)
    cost, how = measure.in_fresh_process(cost_without_effects, groups, options)
    row = within_memory(f"{label(groups, 10)}, effects left out: peak memory", cost.peak, 8e9)
    yield replace(row, note=f"{duration(cost.seconds)}; {how}")


def ratings(options):
    table = load("lme4::InstEval")[: options.size(None, 500)]
    return table[["service", "s", "d"]].assign(good=(table["y"] > 3).astype(int))


def cost_of_ratings(options):
    def describe(idata):
        means = idata["posterior"].to_dataset()[["s_sd", "d_sd"]].mean()
        return f"sds {means['s_sd']:.3f} and {means['d_sd']:.3f}; {describe_fit(idata)}"

    table = ratings(options)
    return measure.cost(
        lambda: default_fit(pml.logistic_model(table, "good", groups=["s", "d"])), describe, 0
    )


def fit_in_r(package, table):
    """Return the seconds, the sds and the package's version, or None if it is not installed."""
    if not shutil.which("Rscript"):
        return None
    ask = ["Rscript", "-e", f"cat(format(packageVersion('{package}')))"]
    version = subprocess.run(ask, capture_output=True, text=True).stdout
    if not version:
        return None
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        table.to_csv(file.name, index=False)
        script = Path(__file__).with_name("insteval.R")
        output = subprocess.check_output(["Rscript", script, file.name, package])
    return *map(float, output.split()[-3:]), version


def insteval(options):
    cost, found = measure.in_fresh_process(cost_of_ratings, options)
    yield replace(within_memory("InstEval: peak memory", cost.peak, 4e9), note=found)
    for package, target in {"glmmTMB": 2, "lme4": 1}.items():
        if result := fit_in_r(package, ratings(options)):
            seconds, students, lecturers, version = result
            note = f"its sds {students:.3f} and {lecturers:.3f}"
            yield race(
                "InstEval: time", cost.seconds, f"{package} {version}", seconds, target, note
            )
        else:
            note = f"skipped the peer: no Rscript with {package} on PATH"
            yield Row("InstEval: time", duration(cost.seconds), note=note)


def run(options):
    return options.each(
        {"scaling": scaling, "many": many, "insteval": insteval, "nuts": against_nuts}
    )
