import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pymc_laplace as pml

PROBABILITIES = xr.DataArray(
    [[0.95, 0.05], [0.6, 0.4], [0.1, 0.9]],
    {"observation": [7, 8, 9], "class": ["well", "ill"]},
    ("observation", "class"),
)
LOSS = pd.DataFrame({"ill": [10, 2, 0], "well": [0, 2, 5]}, index=["release", "refer", "treat"])


def test_equal_losses_give_the_most_probable_class():
    decision = pml.decide(PROBABILITIES)
    assert decision["action"].values.tolist() == ["well", "well", "ill"]
    assert decision["observation"].values.tolist() == [7, 8, 9]
    np.testing.assert_allclose(decision["expected_loss"], [0.05, 0.4, 0.1])


@pytest.mark.parametrize(
    "loss", [LOSS, LOSS.to_dict("index"), {"release": [0, 10], "refer": [2, 2], "treat": [5, 0]}]
)
def test_losses_are_matched_by_label_and_actions_need_not_be_classes(loss, tmp_path):
    decision = pml.decide(PROBABILITIES.to_pandas(), loss)
    assert decision["action"].values.tolist() == ["release", "refer", "treat"]
    np.testing.assert_allclose(decision["expected_loss"], [0.5, 2, 0.5])
    decision.to_netcdf(tmp_path / "decision.nc")


def test_a_square_array_acts_by_class_and_draws_are_averaged_first():
    draws = xr.concat([PROBABILITIES, PROBABILITIES.copy(data=PROBABILITIES[::-1])], "draw")
    decision = pml.decide(draws, [[0, 1.2], [1, 0]])
    assert decision["action"].values.tolist() == ["ill", "well", "ill"]


@pytest.mark.parametrize("seed", range(5))
def test_no_action_has_a_smaller_expected_loss(seed):
    rng = np.random.default_rng(seed)
    probabilities, loss = rng.dirichlet(np.ones(4), size=20), rng.normal(size=(6, 4))
    decision = pml.decide(probabilities, loss)
    for p, action, least in zip(probabilities, *decision.values(), strict=True):
        assert float(least) == pytest.approx(loss[int(action)] @ p)
        assert all(least <= row @ p + 1e-12 for row in loss)


@pytest.mark.parametrize(
    ("probabilities", "loss", "message"),
    [
        (PROBABILITIES, LOSS.T, "Its rows are the actions"),
        (PROBABILITIES, np.ones((2, 3)), r"shape \(2, 3\)"),
        (PROBABILITIES, {"treat": {"ill": 0, "well": 5}, "wait": {"ill": 1}}, "finite number"),
        (PROBABILITIES.sel({"class": "ill"}), None, "no 'class'"),
        (PROBABILITIES * 100, None, "sum to 1"),
        (PROBABILITIES.where(PROBABILITIES < 0.9), None, "sum to 1"),
    ],
)
def test_bad_input_is_named(probabilities, loss, message):
    with pytest.raises(ValueError, match=message):
        pml.decide(probabilities, loss)
