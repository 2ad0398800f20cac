"""The layers that `accelerate` runs with fused operators: norms, gates, attention and the like.

Libraries have hundreds of such classes, which differ in small ways. So a layer is recognised by
its parts, and taken only if a probe shows that it computes one of the `formulas`.
"""
