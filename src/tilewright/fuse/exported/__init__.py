"""Fusion inside `tw.export`, as a pass over the steps that a fused function has recorded."""
