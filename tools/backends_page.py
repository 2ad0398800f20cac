"""Writes the tables of docs/backends.md from the target descriptions."""

import re
from pathlib import Path

from cubelet.ir import targets, types

PAGE = Path(__file__).parents[1] / "docs" / "backends.md"
HARDWARE, SOFTWARE, COMPILED = "hardware", "software driver", "compiled"
# The most that has been done with each. The page says what each word stands for.
TARGETS = [
    (targets.cuda("sm_90a"), HARDWARE),
    *((targets.cuda(name), COMPILED) for name in ("sm_89", "sm_80", "sm_75")),
    (targets.cuda("sm_70"), "simulated"),
    *((targets.hip(f"gfx{name}"), COMPILED) for name in ("1030", "1100", "1200", "90a", "942")),
    (targets.METAL, "stand-in"),
    (targets.VULKAN, f"{HARDWARE}; {SOFTWARE}"),
    (targets.WEBGPU, f"{HARDWARE}; {SOFTWARE}"),
    *((targets.cpu(name), HARDWARE) for name in ("avx512", "avx2", "sse2")),
    (targets.cpu("neon"), "emulated"),
]


def table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def matrix_types(target):
    operands = [x.a.element for x in target.matrix_instructions]
    operands += [x.a for x in target.opaque_products]
    return " ".join(dict.fromkeys(type.name for type in operands))


def target_row(target, tried):
    return [
        f"`{target.name}`",
        tried,
        str(target.plane_dim),
        f"{target.max_shared_bytes // 1024:,}",
        "yes" if target.has_native(types.F64) else "no",
        matrix_types(target),
    ]


def holders(feature, family):
    names = [target.architecture for target in family if target.supports(feature)]
    return "yes" if len(names) == len(family) else " ".join(names)


def tables():
    families = {}
    for target, _ in TARGETS:
        families.setdefault(target.backend, []).append(target)
    header = "Target", "Tried", "Plane", "Shared KiB", "f64", "Matrix unit"
    features = (
        [
            f"`{feature.name}`: {feature.value}",
            *(holders(feature, family) for family in families.values()),
        ]
        for feature in targets.Feature
    )
    return {
        "targets": table(header, (target_row(*row) for row in TARGETS)),
        "features": table(["Feature", *(f"`{name}`" for name in families)], features),
    }


def updated(page):
    for name, text in tables().items():
        marker = f"<!-- {name}, written by tools/backends_page.py -->\n"
        page, count = re.subn(rf"{re.escape(marker)}(\|.*\n)*", f"{marker}{text}\n", page)
        assert count == 1, f"the page lacks {marker}"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
