"""The faults of a simulated launch."""

from cubelet import ir
from cubelet.errors import KernelError
from cubelet.runtime import records


class Faults:
    """Keeps the first of those that the launch survives, which is raised at its end."""

    def __init__(self, kernel_name: str) -> None:
        self._kernel_name = kernel_name
        self.first: KernelError | None = None

    def note(self, message: str, op: ir.Op) -> None:
        self.first = self.first or records.fault(self._kernel_name, message, op.location)
