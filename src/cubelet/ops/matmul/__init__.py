"""Matrix products, from four levels of interchangeable parts.

- `schedule`: which cube computes which tile of the result, and which slice of K.
- `pipelines`: the loop over K, which `loaders` feed.
- `tiles`: the arithmetic on one stage of that loop.
- `epilogue`: what happens to a finished sum, which `writers` then store.

`entry`, `grouped` and `chained` state a call as a `Problem`, and `algorithms` picks parts for that.
"""
