import pytest


@pytest.fixture(autouse=True)
def on_every_device(device):
    pass
