"""Derives from a kernel a much smaller one, which counts its FLOPs and bytes."""
