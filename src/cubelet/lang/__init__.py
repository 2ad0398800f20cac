"""What kernels call. Each function here appends to the kernel being compiled."""
