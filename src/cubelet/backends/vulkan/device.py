from cubelet.errors import UnsupportedError
from cubelet.runtime.device import Device


def device_names() -> list[str]:
    raise UnsupportedError("no driver")


def open_device(name: str) -> Device:
    raise UnsupportedError("no driver")
