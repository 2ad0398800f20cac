"""Python's own errors at compile time, in terms of the kernel that caused them."""

from types import ModuleType

from cubelet.frontend.type_tests import python_types
from cubelet.lang.matrices import Matrix
from cubelet.lang.messages import Message
from cubelet.lang.structured_arrays import Records, Unaligned
from cubelet.lang.tensors import Tensor
from cubelet.lang.tiles.grids import Grid
from cubelet.lang.tiles.tile import Tile
from cubelet.lang.values import Line, Value

_ADVICE = {
    Value: "a run-time number has no `{}`; see the functions of `cl`",
    Line: "a line has no `{}`; index its lanes, or use its arithmetic",
    Matrix: "a matrix has no `{}`; index it, or see cl.det and cl.inverse",
    Records: "records have no `{0}`; a field is `x[i]['{0}']`",
    Unaligned: "a field that is not aligned has no `{}`; index it, or pass a copy of the field",
    Tile: "a tile has no `{}`; see the functions of `cl`, and its `map`, `reduce` and `scan`",
    Grid: "a grid has no `{}`; load one of its tiles first, as in `grid[i, j]`",
    Tensor: "a tensor has no `{}`; index it, or loop over it",
    Message: "text with run-time values in it has no `{}`; it can only be printed",
}

# What NumPy, PyTorch and Triton have as functions or methods, and how a kernel says it.
_SPELLINGS = {
    "arange": "make a tile of positions, as in `(i,) = cl.indices(n)`",
    "full ones zeros_like": "make a tile with `cl.tile(shape, dtype, fill=value)`",
    "where masked_fill": "use `cl.select(condition, a, b)`",
    "to cast float half": "cast it by calling a type, as in `cl.f16(t)`",
    "dot matmul": "multiply tiles with `a @ b`",
    "flatten ravel view": "use `t.reshape(...)`",
    "expand_dims unsqueeze": "add an axis with `t[:, None]`",
    "trans permute": "use `t.T` or `t.transpose(...)`",
    "program_id": "use cl.CUBE_POS_X, cl.CUBE_POS_Y or cl.CUBE_POS_Z",
    "cdiv": "use cl.ceil_div",
    "store": "assign to a grid, as in `x.tiles(shape)[i, j] = t`",
    "item": "index it, as in `t[0, 0]`, or reduce it",
    "copy clone": "it needs none, since nothing changes a tile",
    "sum min max argmin argmax cumsum sort": "a tile has it as a method, as in `t.{}(axis=1)`",
}


def explained(error: Exception) -> str:
    if isinstance(error, AttributeError) and error.name:
        is_ours = isinstance(error.obj, ModuleType) and error.obj.__name__ == "cubelet"
        for names, spelling in _SPELLINGS.items() if is_ours or type(error.obj) is Tile else ():
            if error.name in names.split():
                owner = "`cl`" if is_ours else "a tile"
                return f"{owner} has no `{error.name}`; {spelling.format(error.name)}"
        if advice := _ADVICE.get(type(error.obj)):
            return advice.format(error.name)
        if kinds := python_types(error.obj):
            return f"in a kernel, this {kinds[0].__name__} has no `{error.name}`"
    if isinstance(error, ValueError) and "setting an array element with a sequence" in str(error):
        return (
            "NumPy cannot put a run-time value in an array; use the functions of `cl`, such as "
            "cl.select and cl.line, or a cl.local"
        )
    return f"{type(error).__name__} at compile time: {error}"
