"""Charts of the rows of `gemm`, `chain` and `conv`."""
