"""What the Triton kernels share: launching, tiles, GEMM main loops and reductions."""
