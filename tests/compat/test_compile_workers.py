"""The processes that run Triton's back end."""

import os
import select
import subprocess
import sys

import pytest

# Its worker is stuck in a compile. It prints the worker's id once that has begun, or at once.
PARENT = """
import sys, time
from tilewright.compat.triton.binary import pool

tell = "os.write(3, b'begun\\\\n')" if sys.argv[1] == "compiling" else "None"
stuck = f"import time; w.inspect = lambda request: ({tell}, time.sleep(60))"
pool._START = pool._START.replace(
    "; main()", f"; import os, tilewright.compat.triton.binary.worker as w; {stuck}; main()"
)
worker = pool._Worker().process
print('{"ttir": "", "options": "", "target": "", "assembled": true}', file=worker.stdin, flush=True)
assert sys.argv[1] == "starting" or worker.stdout.readline() == "begun\\n"
print(worker.pid, flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("state", ["starting", "compiling"])
def test_a_worker_ends_with_a_parent_that_is_killed(state):
    with subprocess.Popen([sys.executable, "-c", PARENT, state], stdout=subprocess.PIPE) as parent:
        worker = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
    has_ended = select.select([worker], [], [], 30)[0]
    os.close(worker)
    assert has_ended
