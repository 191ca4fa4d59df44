"""Breaks real kernels on purpose, and counts how many of the bad ones the checker reports."""
