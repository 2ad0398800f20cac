"""Passes down to what SPIR-V and WGSL both have. `runtime/shader_lowering.py` gives their order.

After them, values are bools or of 32 or 64 bits, memory is words, parameters are read from packed
words, and a jump leaves only its own branch or the innermost loop.
"""
