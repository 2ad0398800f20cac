"""One package for each back end: a code generator and a thin driver, loaded on first use.

Each package has `device_names()`, `open_device(name)`, `describe_target(architecture)`,
`compile_kernel(kernel)` and `generate_source(kernel)`, which needs no vendor's compiler. A package
may also have `compiler_notes(executable)`, for what that compiler said of a kernel's speed.
"""
