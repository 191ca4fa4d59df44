"""The text of `tl.device_print`, laid out as the GPU lays it out."""

from collections.abc import Iterator

from tilewright.check.job import Job
from tilewright.check.phrases import lane_index
from tilewright.cpu.run import Outcome


def printed_text(job: Job, outcome: Outcome) -> str:
    cut = ["[the rest of this launch's output is dropped: it is over the limit of 4 MiB]\n"]
    return "".join([*_lines(job, outcome), *(cut if outcome.print_cut else [])])


def _lines(job: Job, outcome: Outcome) -> Iterator[str]:
    several = {line.site for line in outcome.printed if line.operand > 0}
    for line in outcome.printed:
        site, pid = job.compiled.site(line.site), f"pid {job.coordinates(line.program)}"
        if line.operand < 0:
            yield f"{pid}{site.text}\n"
        operand = f"(operand {line.operand}) " if line.site in several else ""
        for lane, value in enumerate(line.lanes.split()):
            pairs = zip(lane_index(lane, line.shape), line.shape, strict=True)
            index = ", ".join(f"{at:{len(str(size - 1))}}" for at, size in pairs)
            yield f"{pid} idx ({index}){site.text}{operand}{value}\n"
