"""The CPU engine: runs a kernel over host memory, and reports the faults of its programs."""
