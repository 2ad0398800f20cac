import pytest

from ..support import for_each

pytest.importorskip("torch")
from ...differential_gradients import check_sample  # noqa: E402


@pytest.mark.cover(at_most=0)
@for_each(
    "family, count", [("functions", 3), ("scalars", 6), ("tiles", 6), ("units", 6), ("products", 4)]
)
def test_random_kernels_agree_with_autograd_or_are_refused(family, count):
    check_sample(family, range(100, 100 + count))
