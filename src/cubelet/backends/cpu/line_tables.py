"""Python's lines as LLVM's debug metadata, which becomes DWARF."""

from cubelet.errors import Location

_UNIT = "!0"


class LineTable:
    """Each Python function that the kernel calls is described as one that was inlined."""

    def __init__(self, kernel_name: str, start: Location | None) -> None:
        while start and start.caller:
            start = start.caller
        start = start or Location("<unknown>", 0, kernel_name)
        self._numbers: dict[str, str] = {}  # of each node, by its text
        self._file = self._file_of(start)
        self.function = self._subprogram(start._replace(function=kernel_name), start.line)
        # What belongs to no line, such as the loop over cubes, is at line 0.
        self._nowhere = self._node(f"!DILocation(line: 0, scope: {self.function})")
        self._kernel = start.filename, start.function

    def attachment(self, location: Location | None) -> str:
        """What follows an instruction that comes from there."""
        return f", !dbg {self._location(location)}"

    def metadata(self) -> list[str]:
        version = '!{i32 2, !"Debug Info Version", i32 3}'
        unit = f"language: DW_LANG_C, file: {self._file}, emissionKind: FullDebug"
        return [
            f"!llvm.dbg.cu = !{{{_UNIT}}}",
            f"!llvm.module.flags = !{{{self._node(version)}}}",
            f'{_UNIT} = distinct !DICompileUnit({unit}, producer: "Cubelet", isOptimized: true)',
            *(f"{number} = {text}" for text, number in self._numbers.items()),
        ]

    def _location(self, location: Location | None) -> str:
        if location is None:
            return self._nowhere
        place = f"line: {location.line}, column: {min(location.column + 1, 0xFFFF)}"
        if location.caller is None and (location.filename, location.function) == self._kernel:
            return self._node(f"!DILocation({place}, scope: {self.function})")
        scope, call = self._subprogram(location, 0), self._location(location.caller)
        return self._node(f"!DILocation({place}, scope: {scope}, inlinedAt: {call})")

    def _subprogram(self, location: Location, line: int) -> str:
        file, signature = self._file_of(location), self._node("!DISubroutineType(types: !{null})")
        return self._node(
            f"distinct !DISubprogram(name: {quoted(location.function)}, file: {file}, "
            f"line: {line}, scopeLine: {line}, type: {signature}, unit: {_UNIT}, "
            "spFlags: DISPFlagDefinition | DISPFlagOptimized)"
        )

    def _file_of(self, location: Location) -> str:
        return self._node(f'!DIFile(filename: {quoted(location.filename)}, directory: "")')

    def _node(self, text: str) -> str:
        return self._numbers.setdefault(text, f"!{len(self._numbers) + 1}")


def quoted(text: str) -> str:
    """As a string of LLVM's, whatever characters it has."""
    encoded = text.encode(errors="surrogateescape")
    plain = (chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}" for x in encoded)
    return f'"{"".join(plain)}"'
