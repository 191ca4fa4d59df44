"""Runs Liger-Kernel and flash-linear-attention under the checker. See docs/libraries.md."""
