"""Chooses a plan for a matmul. It is pure: no torch, no Triton and no GPU."""
