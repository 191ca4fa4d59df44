"""TTIR as typed Python values."""
