import numpy as np
import pytest
import xarray as xr
from oracles import fit, logistic_data
from scipy import stats

import pymc_laplace as pml


def result(chains=4, draws=1000, mean=0.0, sd=1.0, labels=("a", "b"), seed=0, **attrs):
    rng = np.random.default_rng(seed)
    variables = {
        "beta": (("chain", "draw", "feature"), rng.normal(mean, sd, (chains, draws, len(labels)))),
        "sigma": (("chain", "draw"), rng.gamma(3, size=(chains, draws))),
    }
    posterior = xr.Dataset(variables, {"feature": list(labels)}, attrs)
    return xr.DataTree.from_dict({"posterior": posterior})


def test_closed_forms_for_normal_marginals():
    reference = result(4, 20_000, 1, 2, sampling_time=9.0)
    fits = {
        "shifted": result(1, 70_001, 2, 2, seed=1, sampling_time=0.5),
        "wide": result(3, 30_000, 1, 3, seed=2),
    }
    table = pml.compare_posteriors(fits, reference=reference)
    assert table.index.tolist()[:3] == [
        ("beta[a]", "shifted"),
        ("beta[a]", "wide"),
        ("beta[b]", "shifted"),
    ]
    found = table.loc[[("beta[b]", name) for name in fits], ["mean_error", "sd_ratio", "distance"]]
    expected = [[0.5, 1, 0.5], [0, 1.5, 0.5 * np.sqrt(2 / np.pi)]]
    np.testing.assert_allclose(found, expected, atol=0.02)
    noise = table.loc[("beta[a]", "wide"), ["mcse_mean", "mcse_sd"]]
    np.testing.assert_allclose(noise, [80_000**-0.5, 160_000**-0.5], rtol=0.05)
    np.testing.assert_array_equal(table["time"][:2], [0.5, np.nan])
    assert (table["reference_time"] == 9).all()


@pytest.mark.parametrize(("chains", "draws"), [(1, 1), (3, 7), (2, 100), (5, 333)])
def test_distance_is_scipys_for_any_counts(chains, draws):
    ours, theirs = result(chains, draws, seed=1), result(2, 100)
    a, b = (r.posterior["sigma"].values.ravel() for r in (ours, theirs))
    table = pml.compare_posteriors({"fit": ours}, theirs, var_names="sigma")
    assert table["distance"].item() == pytest.approx(stats.wasserstein_distance(a, b) / b.std())


def test_matches_by_label_not_position():
    reference = result(mean=[0, 50])
    shuffled = reference.posterior.to_dataset().isel(feature=[1, 0]).transpose("feature", ...)
    table = pml.compare_posteriors({"same": shuffled}, reference)
    np.testing.assert_allclose(table[["mean_error", "distance"]], 0, atol=1e-12)
    one = pml.compare_posteriors({"same": shuffled}, reference, var_names=["beta[b]"])
    assert one.index.tolist() == [("beta[b]", "same")]


@pytest.mark.filterwarnings("error")
def test_constants_are_nan_and_units_do_not_matter():
    table = pml.compare_posteriors({"fit": result(seed=1)}, result(mean=0.1, sd=[0, 1]))
    assert table.loc[("beta[a]", "fit"), "mean_error":"mcse_sd"].isna().all()
    small, large = (
        pml.compare_posteriors({"fit": result(sd=sd, seed=1)}, result(sd=sd)) for sd in (1e-20, 1)
    )
    np.testing.assert_allclose(small, large)


def test_reloaded_fit(tmp_path):
    idata = fit(pml.logistic_model(*logistic_data(60, 2)))
    idata.to_netcdf(tmp_path / "fit.nc")
    table = pml.compare_posteriors({"saved": xr.load_datatree(tmp_path / "fit.nc")}, idata)
    assert (table["distance"] == 0).all()
    assert (table["time"] == idata.posterior.attrs["sampling_time"]).all()
    assert (table["mcse_mean"] >= float(idata.fit["ess"]) ** -0.5).all()


@pytest.mark.parametrize(
    ("fits", "var_names", "error", "message"),
    [
        (result(), None, TypeError, "dict"),
        ({}, None, TypeError, "dict"),
        ({"x": 3}, None, TypeError, "'x' has no posterior"),
        ({"x": result()}, ["gamma"], ValueError, "'gamma'.*not in the reference"),
        ({"x": result(labels="ac")}, None, ValueError, r"'x' has no 'beta\[b\]'"),
        ({"x": result(mean=[0, np.inf])}, None, ValueError, r"beta\[b\] that are not finite"),
        ({"x": result().posterior.dataset[["beta"]]}, ["sigma"], ValueError, "no variable 'sigma'"),
    ],
)
def test_bad_input(fits, var_names, error, message):
    with pytest.raises(error, match=message):
        pml.compare_posteriors(fits, result(), var_names=var_names)
