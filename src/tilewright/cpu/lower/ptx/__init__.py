"""Inline PTX, translated to the same instructions as the rest of a kernel."""
