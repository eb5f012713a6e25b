import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.path import Path
from oracles import fit, flat, logistic_data, table
from scipy import stats

import pymc_laplace as pml

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error", "ignore::pymc_laplace.LaplaceWarning")

# Matplotlib fails to draw these if it takes them for mathematics.
COST, OTHER, YES, NO = r"$\cost$", "a$_$b", r"$\yes$", "_no"


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    try:
        for number in pyplot.get_fignums():
            pyplot.figure(number).canvas.draw()
    finally:
        pyplot.close("all")


@pytest.fixture(scope="module")
def shop():
    X, y = logistic_data(120, 2, seed=3)
    frame = pd.DataFrame(X, columns=[COST, OTHER]).assign(kind=[r"$\a$", "b", "b"] * 40)
    model = pml.logistic_model(frame, np.where(y, YES, NO), baseline=NO)
    return frame, model, fit(model)


def normal(chains, draws, mean):
    values = np.random.default_rng(0).normal(mean, 1, (chains, draws, len(mean)))
    return xr.DataTree.from_dict({"posterior": xr.Dataset({"x": (("chain", "draw", "k"), values)})})


def texts(legend):
    return [text.get_text().replace(r"\$", "$") for text in legend.get_texts()]


def test_comparison_draws_every_fit_whatever_its_counts():
    fits = {YES: normal(1, 9000, [1]), NO: normal(7, 1500, [-1])}
    figure = pml.plot_comparison(fits, reference=normal(4, 1000, [0]))
    assert texts(figure.legends[0]) == ["reference", YES, NO]
    for curve, mean in zip(figure.axes[0].lines, [1, -1], strict=True):
        x, density = curve.get_data()
        np.testing.assert_allclose(density, stats.norm.pdf(x, mean), atol=0.03)


def test_comparison_shows_the_worst_of_many_and_says_so():
    fits = {"fit": normal(2, 200, np.isin(np.arange(50), [7, 31]))}
    figure = pml.plot_comparison(fits, normal(4, 100, np.zeros(50)), max_subplots=2)
    assert [ax.get_xlabel() for ax in figure.axes] == ["x[7]", "x[31]"]
    assert "2 of 50" in figure.get_suptitle()


@pytest.mark.parametrize("approximation", ["normal", "student_t", "auto"])
def test_contours_hold_their_mass(shop, approximation):
    _, model, reference = shop
    idata = fit(model, approximation)
    pair = [f"beta[{OTHER}]", "beta[Intercept]"]
    ax = pml.plot_contours({"fit": idata}, reference, var_names=pair)
    points = flat(idata, "beta")[:, [2, 0]]
    inside = [Path(curve.get_xydata()).contains_points(points).mean() for curve in ax.lines]
    np.testing.assert_allclose(inside, [0.5, 0.9], atol=0.025)


def test_probability_curve_is_the_prediction_at_typical_values(shop):
    frame, model, idata = shop
    ax = pml.plot_probability(idata, COST, model=model, at={OTHER: 0.5}, limits=(-4, 4))
    x, curve = ax.lines[0].get_data()
    new = pd.DataFrame({COST: x, OTHER: 0.5, "kind": "b"})
    expected = pml.predict_proba(idata, new, model=model, ci_prob=0.9).sel({"class": YES})
    np.testing.assert_allclose(curve, expected)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (expected["lower"].min(), expected["upper"].max())
    observed = np.column_stack([frame[COST], idata.observed_data["y"]])
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), observed)
    assert len(pml.plot_probability(idata, "kind", model=model).get_xticklabels()) == 2


def test_probability_for_a_named_group():
    herds = table("lme4", "cbpp")
    model = pml.logistic_model("incidence ~ period", herds, trials="size", groups="herd")
    idata = fit(model, draws=100)
    x, curve = pml.plot_probability(idata, model=model, at={"herd": 7}).lines[0].get_data()
    expected = pml.predict_proba(idata, pd.DataFrame({"period": x, "herd": 7}), model=model)
    np.testing.assert_allclose(curve, expected[:, 1])
    ax = pml.plot_probability(idata, model=model, at={"herd": 7}, X=herds[["period"]])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), curve)


def test_decision_boundary_is_where_the_losses_balance(shop):
    _, model, idata = shop
    loss = {"skip": {NO: 0, YES: 3}, COST: {NO: 1, YES: 0}}
    ax = pml.plot_decision_regions(idata, [COST, OTHER], model=model, loss=loss)
    assert {"choose skip", f"choose {COST}"} <= set(texts(ax.get_legend()))
    boundary = next(c for c in ax.collections if getattr(c, "filled", None) is False)
    points = pd.DataFrame(boundary.get_paths()[0].vertices, columns=[COST, OTHER]).assign(kind="b")
    p = pml.predict_proba(idata, points, model=model).sel({"class": YES})
    np.testing.assert_allclose(p, 0.25, atol=0.02)


def test_calibration_pools_ties_and_finds_overconfidence():
    # Sorted by outcome, which would bend an isotonic regression that did not pool equal values.
    p = np.repeat([0.05, 0.7, 0.05, 0.7], [80, 30, 20, 70])
    ax = pml.plot_calibration(np.column_stack([1 - p, p]), np.repeat([0, 1], [110, 90]))
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.05, 0.2], [0.7, 0.7]])
    x, y = ax.collections[0].get_paths()[0].vertices.T
    expected = stats.binom.ppf([0.05, 0.95], 100, 0.05) / 100
    np.testing.assert_allclose([y[x < 0.1].min(), y[x < 0.1].max()], expected, atol=0.011)


def test_many_classes_from_an_array():
    iris = table("datasets", "iris")
    model = pml.softmax_model(iris.iloc[:, :2].to_numpy(), iris["Species"], baseline="virginica")
    idata = fit(model, "normal", draws=25)
    curves = [c.get_ydata() for c in pml.plot_probability(idata, "x0", model=model).lines]
    np.testing.assert_allclose(np.sum(curves, axis=0), 1)
    regions = pml.plot_decision_regions(idata, model=model)
    assert "choose setosa" in texts(regions.get_legend())
    # A class keeps its colour from plot to plot, whichever is the baseline.
    lines = pml.plot_probability(idata, "x0", model=model).lines
    for name, curve, dots in zip(
        iris["Species"].unique(), lines, regions.collections[-3:], strict=True
    ):
        assert to_hex(dots.get_facecolor()[0]) == to_hex(curve.get_color())
        np.testing.assert_array_equal(dots.get_offsets(), iris[iris["Species"] == name].iloc[:, :2])
    ax = pml.plot_calibration(pml.predict_proba(idata, model=model), iris["Species"])
    assert texts(ax.get_legend())[1:4] == [f"class {name}" for name in iris["Species"].unique()]


def test_bad_input(shop):
    _, model, idata = shop
    p = pml.predict_proba(idata, model=model)
    for call, message in [
        (lambda: pml.plot_probability(idata, model=model), "Name 1 of the columns"),
        (lambda: pml.plot_probability(idata, COST, model=model, at={"z": 1}), "'z' is not"),
        (lambda: pml.plot_decision_regions(idata, [COST, "kind"], model=model), "categorical"),
        (lambda: pml.plot_contours({"fit": idata}, idata), "Name two"),
        (lambda: pml.plot_calibration(p, [YES]), "one label for each"),
        (lambda: pml.plot_calibration(p, ["maybe"] * 120), "y has 'maybe'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_import_adds_no_heavy_module_to_pymcs():
    code = "import sys, pymc; a = {*sys.modules}; import pymc_laplace; print(*{*sys.modules} - a)"
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pymc_laplace.plots.posteriors" in added
    assert not {"matplotlib", "arviz_plots", "arviz_stats", "scipy.stats"} & set(added)
