"""The sections of benchmarks/profile.py, and the oracles that the tests share with them."""
