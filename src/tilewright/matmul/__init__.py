"""Planned matmuls: `planner` chooses how `kernels` tile a product, with no autotuning."""
