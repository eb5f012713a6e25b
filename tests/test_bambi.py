"""A Bambi model's result is one that Bambi's methods, ArviZ and our functions all take."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from oracles import fit
from scipy import special

import pymc_laplace as pml
from pymc_laplace import fit as fit_module

bmb = pytest.importorskip("bambi")

from bambi_cases import CASES, check_against_nuts, simulate  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:::bambi.models", "ignore:The intercept is omitted"
)


@pytest.fixture(scope="module")
def grouped():
    model = CASES["varying_intercepts"]()
    return model, fit(model, draws=500)


@pytest.mark.parametrize(
    "name", ["bernoulli", "categorical", "cumulative", "varying_intercepts", "distributional"]
)
def test_the_result_is_that_of_bambis_nuts(name):
    check_against_nuts(name)


def test_predictions_use_the_intercept_of_the_data(grouped):
    model, result = grouped
    frame = simulate()
    ours = model.predict(result, data=frame, inplace=False)["posterior"]["p"]
    with pytest.warns(UserWarning, match="Pass the Bambi model itself"):
        inner = fit(model.backend.model, draws=500)["posterior"]["p"]
    np.testing.assert_allclose(ours, inner)
    assert abs(ours.mean() - frame["grouped_binary"].mean()) < 0.02


def test_interpret_takes_the_result(grouped):
    model, result = grouped
    table = bmb.interpret.predictions(model, result, {"x": [4.0, 6.0], "g": ["g3"]}).summary
    draws = result["posterior"].to_dataset().sel(g__factor_dim="g3")
    for x, found in zip([4, 6], table["estimate"], strict=True):
        p = special.expit(draws["Intercept"] + x * draws["x"] + draws["1|g"])
        assert found == pytest.approx(float(p.mean()))
    plt.close("all")


@pytest.mark.parametrize("name", ["varying_slopes", "categorical", "distributional", "cumulative"])
@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning", "ignore:Estimated shape")
def test_loo_is_that_of_arviz_on_bambis_log_likelihood(name):
    model = CASES[name]()
    result = fit(model, draws=250, idata_kwargs={"log_likelihood": True})
    theirs = model.compute_log_likelihood(result, inplace=False)
    (observed,) = result["log_likelihood"].data_vars.values()
    np.testing.assert_allclose(observed, theirs["log_likelihood"][observed.name], atol=1e-6)
    expected = az.loo(theirs, pointwise=True, reff=float(result["fit"]["ess"]) / 1000)
    xr.testing.assert_allclose(pml.loo(result, model).elpd_i, expected.elpd_i, atol=1e-3)


def test_loo_refuses_the_inner_model_for_a_converted_result(grouped):
    model, result = grouped
    with pytest.raises(ValueError, match="Pass the Bambi model itself"):
        pml.loo(result, model.backend.model)


def test_kfold_leaves_out_the_groups_of_a_column(grouped):
    model, result = grouped
    found = pml.kfold(model, folds=2, by="g", random_seed=0)
    assert simulate().assign(fold=found.elpd_i["fold"]).groupby("g")["fold"].nunique().max() == 1
    assert found.elpd < pml.loo(result, model).elpd


@pytest.mark.parametrize("name", ["gaussian", "categorical"])
@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
def test_the_fit_group_is_on_the_scale_of_the_posterior(name):
    result = fit(CASES[name](), "normal", draws=5000)
    rows = [row for row in result["fit"]["rows"].values if row.startswith(("Intercept", "x"))]
    draws = np.hstack(
        [result["posterior"][v].values.reshape(20000, -1) for v in ("Intercept", "x")]
    )
    normal = result["fit"].to_dataset().sel(rows=rows, columns=rows)
    sd = draws.std(axis=0)
    np.testing.assert_allclose((normal["mean_vector"] - draws.mean(axis=0)) / sd, 0, atol=0.03)
    scaled = normal["covariance_matrix"] / np.outer(sd, sd)
    np.testing.assert_allclose(scaled, np.corrcoef(draws.T), atol=0.03)


def test_an_intercept_that_cannot_be_moved_is_labelled_as_centred():
    priors = {"x": bmb.Prior("HalfNormal", sigma=1)}
    result = fit(bmb.Model("real ~ x", simulate(), priors=priors), draws=10)
    assert set(result["fit"]["rows"].values) == {"sigma_log__", "Intercept_centered", "x_log__"}


def test_rows_and_offsets_come_only_when_asked_for(grouped):
    model, result = grouped
    assert set(result["posterior"]) == {"Intercept", "x", "1|g", "1|g_sigma"}
    more = fit(model, draws=500, include_response_params=True, omit_offsets=False)
    assert set(more["posterior"]) - set(result["posterior"]) == {"p", "1|g_offset"}
    for name in ("Intercept", "p"):
        alone = fit(model, draws=500, var_names=[name])["posterior"]
        assert list(alone) == [name]
        np.testing.assert_allclose(alone[name], more["posterior"][name])


def test_new_priors_take_effect():
    model = CASES["gaussian"]()
    fit(model, draws=10)
    model.set_priors({"x": bmb.Prior("Normal", mu=3, sigma=0.001)})
    assert float(fit(model, draws=10)["posterior"]["x"].mean()) == pytest.approx(3, abs=0.01)


def test_the_draws_of_a_refused_fit_are_converted_too(grouped, monkeypatch):
    model, result = grouped
    fit_model = fit_module.fit_model

    def refuse(*arguments, **options):
        error = pml.LaplaceError("refused")
        error.result = fit_model(*arguments, **options)
        raise error

    monkeypatch.setattr(fit_module, "fit_model", refuse)
    with pytest.raises(pml.LaplaceError) as caught:
        fit(model, draws=500)
    assert caught.value.result["posterior"]["Intercept"].equals(result["posterior"]["Intercept"])


def test_a_saved_result_compares_with_the_one_in_memory(grouped, tmp_path):
    _, result = grouped
    result.to_netcdf(tmp_path / "fit.nc")
    table = pml.compare_posteriors({"saved": xr.load_datatree(tmp_path / "fit.nc")}, result)
    assert len(table) == 13
    assert table["distance"].max() == 0
