"""The places where a kernel reports a fault or prints, to and from JSON."""

from cubelet import ir
from cubelet.errors import Location
from cubelet.jit.exported.files import Json
from cubelet.jit.exported.parameters import named_type, type_name
from cubelet.runtime import queued, records
from cubelet.runtime.executable import Origin


def describe_log() -> Json:
    logs = {
        kind: {"cursor": log.number, "start": log.start, "capacity": log.capacity}
        for kind, log in records.LOGS.items()
    }
    return {"head_bytes": queued.LOG_HEAD_BYTES, "words": records.TOTAL_WORDS, **logs}


def describe(origin: Origin) -> Json:
    return {"types": list(map(type_name, origin.types))} | _message(origin.site, origin.location)


def _message(site: ir.Site, location: Location | None) -> Json:
    return {
        "kind": site.kind,
        "text": [x if isinstance(x, str) else {"format": x.spec} for x in site.parts],
        "choices": [_message(*choice) for choice in site.choices],
        "calls": describe_calls(location),
    }


def describe_calls(location: Location | None) -> list[Json]:
    """The innermost first."""
    if location is None:
        return []
    call = {
        "file": location.filename,
        "line": location.line,
        "function": location.function,
        "column": location.column,
        "end_column": location.end_column,
    }
    return [call, *describe_calls(location.caller)]


def restore(kernel: str, entry: Json) -> Origin:
    return Origin(kernel, *_site(entry), tuple(map(named_type, entry["types"])))


def _site(entry: Json) -> tuple[ir.Site, Location | None]:
    parts = tuple(x if isinstance(x, str) else ir.Field(x["format"]) for x in entry["text"])
    site = ir.Site(entry["kind"], parts, tuple(map(_site, entry["choices"])))
    return site, restore_calls(entry["calls"])


def restore_calls(calls: list[Json]) -> Location | None:
    location = None
    for call in reversed(calls):
        span = call["column"], call["end_column"]
        location = Location(call["file"], call["line"], call["function"], *span, location)
    return location
