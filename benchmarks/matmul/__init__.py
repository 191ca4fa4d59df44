"""Matmuls and mixtures of experts against their peers: `python -m benchmarks.matmul`."""
