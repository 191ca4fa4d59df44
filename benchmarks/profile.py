"""The profiler's counts, times, overhead and metric ring, each against an oracle or a peer.

    python benchmarks/profile.py [SECTION ...] [--size tiny|test|real] [--seeds N]

The sections are in profiler/, and `--help` lists them. Exits 1 if a target is missed.
"""

import sys
import sysconfig
from pathlib import Path

if __name__ == "profile":
    # A script in this folder has it first on its path, so cProfile, which torch imports, gets this
    # file in place of the standard library's.
    _standard = Path(sysconfig.get_path("stdlib"), "profile.py")
    exec(compile(_standard.read_bytes(), _standard, "exec"))

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from benchmarks.profiler.sections import main

    sys.exit(main())
