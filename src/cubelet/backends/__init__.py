"""One package for each back end: a code generator and a thin driver, loaded on first use.

Each package has `device_names()`, `open_device(name)`, `describe_target(architecture)` and
`compile_kernel(kernel)`. If that needs a vendor's compiler,
`generate_source(kernel)` stops before it.
"""
