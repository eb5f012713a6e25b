"""`python -m pymc_laplace`: from the Challenger O-ring data to a decision, checked against NUTS."""

import argparse
import time
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import pandas as pd
import pymc as pm
import xarray as xr

import pymc_laplace as pml

LAUNCH_TEMPERATURE = 31
# For illustration: launching into an O-ring failure is twenty times as bad as a delay.
LOSS = pd.DataFrame({0: [0, 1], 1: [20, 1]}, index=["launch", "postpone"])


def load_challenger() -> pd.DataFrame:
    """Return the 23 launches of Dalal, Fowlkes and Hoadley (1989): "temperature" and "failed"."""
    with (files("pymc_laplace") / "data" / "challenger.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file, comment="#")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the demonstration with these command-line arguments."""
    parser = argparse.ArgumentParser(
        prog="python -m pymc_laplace",
        description="Fit the Challenger O-ring data, compare with NUTS, and decide on the launch.",
    )
    parser.add_argument(
        "--output", type=Path, default="challenger.png", help="the plot's file (%(default)s)"
    )
    output = parser.parse_args(arguments).output
    if not output.parent.is_dir():
        parser.error(f"--output: there is no directory {output.parent}")
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error(f"--output: {output} must end in .png, .pdf or .svg")

    launches = load_challenger()
    print(
        f"{len(launches)} shuttle launches before Challenger, {launches['failed'].sum()} with an "
        "O-ring failure (Dalal, Fowlkes and Hoadley, 1989)."
    )
    # Measured from 70 °F, since NUTS is slow when intercept and slope are nearly collinear.
    model = pml.logistic_model("failed ~ I(temperature - 70)", launches)
    with warnings.catch_warnings(action="ignore", category=pml.LaplaceWarning):
        # The textbook fits would warn that they are poor, which the table is about to show.
        fits: dict[str, xr.DataTree] = {
            name: pml.laplace_fit(model, approximation=name, random_seed=1, quiet=True)
            for name in ("normal", "student_t", "auto")
        }
    print("Running NUTS for comparison; it compiles the model first.", flush=True)
    started = time.perf_counter()
    nuts = pm.sample(2000, model=model, chains=4, cores=1, random_seed=1, quiet=True)
    # The whole call, as for the fits: PyMC's own figure leaves out compiling.
    nuts["posterior"].attrs["sampling_time"] = time.perf_counter() - started

    table = pml.compare_posteriors(fits, reference=nuts)
    print(
        "\nErrors against NUTS, in its posterior sd, and times in seconds ('auto' is the default):"
    )
    print(table.to_string(float_format="{:.2f}".format))
    _save_plot(fits, nuts, output)
    print(f"\nSaved the posteriors' plot as {output}.\n")
    _report_decision(fits["auto"], model, launches["temperature"].min())


def _save_plot(fits: dict[str, xr.DataTree], nuts: xr.DataTree, output: Path) -> None:
    from matplotlib import pyplot

    # A file needs no display.
    pyplot.switch_backend("agg")
    figure = pml.plot_comparison(fits, reference=nuts, reference_label="NUTS")
    figure.savefig(output, dpi=150)
    pyplot.close(figure)


def _report_decision(idata: xr.DataTree, model: pm.Model, coldest: int) -> None:
    morning = pd.DataFrame({"temperature": [LAUNCH_TEMPERATURE]})
    p = pml.predict_proba(idata, morning, model=model, ci_prob=0.9).squeeze("observation")
    risk, decision = p.sel({"class": 1}), pml.decide(p, LOSS)
    print(
        f"Risk of an O-ring failure at {LAUNCH_TEMPERATURE} °F: {risk.item():.1%} (90% interval "
        f"{risk['lower'].item():.1%} to {risk['upper'].item():.1%}).\n"
        f"This extrapolates: the coldest earlier launch was at {coldest} °F.\n"
        f"Loss: {LOSS.loc['launch', 1]} for a launch with a failure, {LOSS.loc['launch', 0]} for "
        f"one without, {LOSS.loc['postpone', 0]} for postponing.\n"
        f"Decision: {decision['action'].item()} (expected loss "
        f"{decision['expected_loss'].item():.1f}; launching, {LOSS.loc['launch'] @ p.values:.1f})."
    )


if __name__ == "__main__":
    main()
