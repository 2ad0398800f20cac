"""Which of a backward kernel's arguments may share memory, and which must share a layout."""

import math

from cubelet.errors import ArgumentError
from cubelet.jit.array import Array
from cubelet.jit.backward.signatures import PairedBinding, tie_complaint
from cubelet.jit.backward.surveys import Survey
from cubelet.passes.gradients.program import PREFIX


def require_values_kept(survey: Survey, binding: PairedBinding) -> None:
    """The forward kernel must not have written over anything that the gradients depend on."""
    named, gradients = binding.named, binding.gradients
    for name in survey.written:
        others = survey.read | (survey.written - {name} if name in gradients else set())
        found = [f"`{other}`" for other in sorted(others) if named[name].overlaps(named[other])]
        if name in gradients and name in survey.stored and overlaps_itself(named[name]):
            found.append("itself")
        if found:
            raise ArgumentError(
                f"{binding.kernel_name}(): the kernel writes `{name}`, which overlaps {found[0]}, "
                "so values are lost that the gradients need"
            )


def with_overlapping_gradients(survey: Survey, binding: PairedBinding) -> set[str]:
    """The read tensors whose gradients overlap each other. Any other overlap is refused."""
    named, gradients, found = binding.named, binding.gradients, set()
    read = [*survey.read, *(PREFIX + name for name in gradients if name in survey.written)]
    for name, gradient in gradients.items():
        if survey.is_tied(name) and not have_one_layout(gradient, named[name]):
            raise binding.error(PREFIX + name, tie_complaint(name))
        if name in survey.written:
            continue
        if not gradient.is_writable:
            raise binding.error(PREFIX + name, "the kernel adds to it, but it is read-only")
        if overlaps_itself(gradient):
            raise binding.error(PREFIX + name, "the kernel adds to it, but its elements overlap")
        for other in (x for x in read if gradient.overlaps(named[x])):
            raise binding.error(PREFIX + name, f"the kernel adds to it, but it overlaps `{other}`")
        if any(x != name and gradient.overlaps(y) for x, y in gradients.items()):
            found.add(name)
    return found


def have_one_layout(a: Array, b: Array) -> bool:
    return all(n < 2 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def overlaps_itself(array: Array) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return math.prod(array.shape) > 0
        reach += stride * (extent - 1)
    return False
