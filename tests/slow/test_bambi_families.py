"""Every Bambi family and kind of term against the stored answers of Bambi's own NUTS."""

import pytest

bmb = pytest.importorskip("bambi")

from bambi_cases import CASES, FAMILIES, check_against_nuts  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The intercept is omitted")


def test_no_family_is_left_out():
    assert set(FAMILIES) == set(bmb.defaults.families.BUILTIN_FAMILIES)


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_bambis_nuts(name):
    check_against_nuts(name)
