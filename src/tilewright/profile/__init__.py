"""Times kernels, and counts their FLOPs and bytes."""
