"""`cubelet bench gemm` and `chain`: a profiler for matrix products."""
