"""`cubelet selftest`."""

from cubelet.cli.selftest.command import selftest

__all__ = ["selftest"]
