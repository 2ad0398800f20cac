import pytest


@pytest.fixture(autouse=True)
def on_every_device(device):
    """Runs each test of the language once for each device."""
