"""The table for a report."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from oracles import fit, logistic_data, table
from scipy import sparse

import pymc_laplace as pml


@pytest.fixture(scope="module")
def loans():
    X, y = logistic_data(3000, 3)
    columns = {"income": 60_000 + 20_000 * X[:, 0], "rate": 0.05 + 0.01 * X[:, 1]}
    return pd.DataFrame(columns | {"owner": (X[:, 2] > 1.5).astype(int), "y": y})


def test_odds_ratios_are_over_steps_that_suit_the_columns(loans, tmp_path):
    formula = "y ~ income + rate + owner"
    fit(pml.logistic_model(formula, loans)).to_netcdf(tmp_path / "fit.nc")
    found = pml.summary(xr.load_datatree(tmp_path / "fit.nc"), ci_prob=0.8)
    assert found["odds_ratio"].isna().tolist() == [True, False, False, False]
    steps = np.array([10_000, 0.01, 1])
    np.testing.assert_allclose(found["step"][1:], steps)
    expected = smf.logit(formula, loans).fit(disp=False)
    np.testing.assert_allclose(found["sd"], expected.bse, rtol=0.05)
    ratios = np.exp(np.c_[expected.params, expected.conf_int(0.2)][1:] * steps[:, None])
    np.testing.assert_allclose(found[["odds_ratio", "odds_lower", "odds_upper"]][1:], ratios, 0.03)


def test_sparse_columns_get_steps_too(loans):
    X = sparse.csr_matrix(loans[["income", "owner"]].to_numpy())
    assert pml.summary(fit(pml.logistic_model(X, loans["y"])))["step"][1:].tolist() == [10_000, 1]


def test_groups_and_curves_are_reported_without_odds_ratios():
    births = table("MASS", "birthwt")
    result = fit(pml.logistic_model("low ~ s(age) + bs(lwt, df=3) + smoke + (1 | ftv)", births))
    found = pml.summary(result)
    assert found["odds_ratio"].dropna().index.tolist() == ["beta[smoke]"]
    assert found.index[-2:].tolist() == ["ftv_sd", "s_age_sd"]
    assert found.loc["ftv_sd", "mean"] == pytest.approx(float(result["posterior"]["ftv_sd"].mean()))
    assert found.attrs["method"] == result["fit"].attrs["method"]
    assert (found["ess"] == round(float(result["fit"]["ess"]))).all()


def test_each_class_of_a_softmax_shares_its_columns_step():
    model = pml.softmax_model("race ~ lwt + smoke", table("MASS", "birthwt"))
    result = fit(model)
    found = pml.summary(result).dropna()
    assert found["step"].tolist() == [10, 10, 1, 1]
    per_unit = pml.odds_ratios(result, model=model)["median"].to_numpy()
    np.testing.assert_allclose(found["odds_ratio"], per_unit ** found["step"], rtol=1e-6)


def test_a_probit_has_cutpoints_and_no_odds():
    model = pml.ordinal_model("race ~ lwt", table("MASS", "birthwt"), link="probit")
    found = pml.summary(fit(model))
    assert found.index.tolist() == ["beta[lwt]", "cutpoints[1|2]", "cutpoints[2|3]"]
    assert "odds_ratio" not in found


def test_any_model_leaves_out_what_is_by_row_and_chains_get_r_hat():
    with pm.Model() as model:
        mean = pm.Deterministic("mean", pm.Normal("mu") * np.ones(24))
        pm.Normal("y", mean, observed=np.full(24, 2.5))
    result = fit(model).drop_nodes("fit")
    found = pml.summary(result)
    assert found.index.tolist() == ["mu"]
    np.testing.assert_allclose(found.loc["mu", ["mean", "sd", "r_hat"]], [2.4, 0.2, 1], atol=0.02)
    assert len(pml.summary(result, var_names=["mean"])) == 24
    with pytest.raises(ValueError, match="not in the posterior"):
        pml.summary(result, var_names=["nu"])
