"""A workbench for Triton GPU kernels."""
