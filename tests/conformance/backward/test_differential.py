import pytest

from ..support import for_each

pytest.importorskip("torch")
from ...differential_gradients import check_sample  # noqa: E402


@pytest.mark.cover(at_most=0)
@for_each("first", [100, 103])
@for_each("family", ["functions", "scalars", "tiles", "units", "products"])
def test_random_kernels_agree_with_autograd_or_are_refused(family, first):
    check_sample(family, range(first, first + 3))
