"""A step as a host that submits work and a GPU that does it in order, to try changes on."""

from dataclasses import dataclass, replace

import numpy as np

OTHER_WORK_NS = 1_000_000  # a host that takes longer than this over one launch is not launching


@dataclass(frozen=True)
class Queue:
    """Each array has an item for each piece of work, in the order of submission."""

    total: np.ndarray  # the index of its total
    clock_ns: np.ndarray  # when it was submitted, by the probe's clock
    host_ns: np.ndarray  # that the host spends before it submits this, other than in waits
    gpu_ns: np.ndarray
    waits: np.ndarray  # whether the host then waits for its end
    latency_ns: float = 0  # that each wait adds to what follows it

    def schedule(self) -> tuple[np.ndarray, np.ndarray]:
        """When each piece is submitted, and when it ends."""
        host, gpu = np.cumsum(self.host_ns), np.cumsum(self.gpu_ns)
        lead = host - (gpu - self.gpu_ns)  # the idle time before each, if the host never waited
        waits = np.flatnonzero(self.waits[:-1])
        # From one wait to the next, the GPU ends as late as its latest lead makes it.
        longest = np.maximum.reduceat(lead, np.concatenate([[0], waits + 1]))[:-1]
        waited = np.zeros(len(host))
        waited[waits + 1] = gpu[waits] - host[waits] + longest + self.latency_ns
        waited = np.cumsum(waited)
        return host + waited, gpu + np.maximum.accumulate(lead + waited)

    def time_ns(self) -> float:
        return float(self.schedule()[1][-1])

    def without_waits(self, chosen: np.ndarray) -> "Queue":
        """The call goes too, but not what else the host did before it."""
        gone = chosen & self.waits
        host_ns = np.where(gone & (self.host_ns < OTHER_WORK_NS), 0, self.host_ns)
        return replace(self, host_ns=host_ns, waits=self.waits & ~gone)
