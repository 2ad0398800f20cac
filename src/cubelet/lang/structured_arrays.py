"""NumPy's structured arrays, as tensors of records. Each field is a strided tensor of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cubelet.errors import CompileError
from cubelet.lang.functions import Const
from cubelet.lang.maths import bitcast
from cubelet.lang.rows import Rows
from cubelet.lang.sequences import DeviceSequence
from cubelet.lang.tensors import Tensor, as_entries, is_position
from cubelet.lang.values import DType, Line, describe, guarded_repr, has_tiles, line


class FieldLayout(NamedTuple):
    shape: tuple[int, ...]  # of its part of one record
    # If it is not aligned, its type. Its tensor then has one more axis, of narrower words.
    unaligned: DType | None


@dataclass(frozen=True, eq=False, repr=False)
class Records(DeviceSequence):
    """With no axes it is one record. It stays a view, as NumPy's does."""

    fields: dict[str, Any]  # on the host, these are NumPy's views
    layouts: Const[tuple[FieldLayout, ...]]
    ndim: Const[int]
    # The indexing so far. It waits for a field, so that only that one's bounds are checked.
    keys: tuple[tuple[Any, ...], ...] = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._field(next(iter(self.fields))).shape[: self.ndim]  # type: ignore[no-any-return]

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def length(self) -> Any:
        return self.shape[0] if self.ndim else len(self.fields)

    def item(self, position: Any) -> Any:
        return self[position]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(name := self._name(key), str):
            field = self._field(name)
            return field if isinstance(field, Records) else field[()]
        if has_tiles(key):
            raise CompileError("tiles index one field of records, as in `x['field'][i, j]`")
        entries = as_entries(key, self)
        ndim = sum(not is_position(entry) for entry in entries)
        return replace(self, ndim=ndim, keys=(*self.keys, tuple(entries)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(name := self._name(key), str):
            self._field(name)[...] = value
            return
        record, count = self[key], len(self.fields)
        if record.ndim:
            raise CompileError("a kernel writes one record at a time; loop over the slice")
        is_record = isinstance(value, Records) and not value.ndim
        values = value._loaded() if is_record else value
        if not isinstance(values, tuple) or len(values) != count:
            wanted = f"a record or a tuple of {count} fields"
            raise CompileError(f"expected {wanted}, got {describe(value)}")
        for name, part in zip(self.fields, values, strict=True):
            record[name] = part

    def _name(self, key: Any) -> Any:
        """The fields of one record also have numbers."""
        if not self.ndim and type(key) is int and -len(self.fields) <= key < len(self.fields):
            return list(self.fields)[key]
        return key

    def _loaded(self) -> tuple[Any, ...]:
        return tuple(
            x._loaded()
            if isinstance(x, Records)
            else x._load_whole(x.shape)
            if isinstance(x, Rows)
            else x
            for x in self
        )

    def _field(self, name: str) -> Any:
        """A view, even of one number."""
        if name not in self.fields:
            raise CompileError(f"there is no field {name!r}, only {[*self.fields]}")
        field, layout = self.fields[name], self.layouts[list(self.fields).index(name)]
        if isinstance(field, Tensor):
            known = layout.shape
            if layout.unaligned:
                known += (layout.unaligned.itemsize // field.dtype.itemsize,)
            field = replace(field, shape=field.shape[: field.ndim - len(known)] + known)
        for key in self.keys:
            field = field[(*key, ...)]
        return Unaligned(field, layout.unaligned) if layout.unaligned else field

    def __repr__(self) -> str:
        kind = f"{self.ndim}-axis tensor of records" if self.ndim else "record"
        return guarded_repr(f"a {kind} with fields {', '.join(self.fields)}")


@dataclass(frozen=True, eq=False, repr=False)
class Unaligned(Rows):
    """A field of packed records, which is read and written in pieces."""

    words: Tensor  # whose last axis is the pieces of one number
    dtype: Const[DType]

    @property
    def shape(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.words.shape[:-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _view(self, key: Any) -> Unaligned:
        return replace(self, words=self.words[(*as_entries(key, self), ...)])

    def __getitem__(self, key: Any) -> Any:
        view = self._view(key)
        if view.shape:
            return view
        pieces = view.words._load_row()
        parts = bitcast(pieces, self.dtype.part)
        return self.dtype(*parts) if self.dtype.is_complex else parts

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self._view(key)
        if not view.shape:
            value = self.dtype(value)
            parts = line(value.real, value.imag) if self.dtype.is_complex else line(value)
            view.words._store_row(bitcast(parts, self.words.dtype))
        elif not view._store_whole(value):
            view._fill(value)

    def _with_shape(self, shape: tuple[int, ...]) -> Unaligned:
        return replace(self, words=self.words._with_shape((*shape, self.words.shape[-1])))

    def _load_row(self) -> Line:
        return line(*self)

    def _store_row(self, value: Line) -> None:
        for position, lane in enumerate(value):
            self[position] = lane

    def __repr__(self) -> str:
        return guarded_repr(f"the unaligned {self.dtype.name} field `{self.words.buffer.name}`")
