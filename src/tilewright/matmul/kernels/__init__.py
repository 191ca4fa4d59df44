"""The Triton kernels. They take every decision as an argument and make none."""
