"""Decides which bodies share a launch. A launch gives each program what its neediest body takes."""

import functools
from dataclasses import dataclass
from typing import Any

from tilewright.fuse.body import Body, Options
from tilewright.hardware import Gpu

MAX_BODIES = 16  # in one kernel, which bounds the time to compile it
_BASE_REGISTERS = 24
_ENOUGH_THREADS = 1024  # on an SM: with more, a kernel that waits on memory gains little
_DEFAULT_WARPS = 4


@dataclass
class Group:
    bodies: list[Body]
    options: Options
    num_stages: int | None
    apart: str | None  # why it is not part of the first group

    @property
    def launch_options(self) -> dict[str, Any]:
        return dict(self.options) | ({"num_stages": self.num_stages} if self.num_stages else {})


@functools.lru_cache(maxsize=1024)
def partition(bodies: tuple[Body, ...], gpu: Gpu) -> list[Group]:
    groups: list[Group] = []
    # Each group's first body loses the most to the others. Bodies that take any options go last.
    for body in sorted(bodies, key=lambda body: (body.options is None, -occupancy(body, gpu))):
        objections = [_objection(group, body, gpu) for group in groups]
        if None in objections:
            group = groups[objections.index(None)]
            group.bodies.append(body)
            group.num_stages = group.num_stages or body.num_stages
        else:
            apart = next(iter(objections), None)
            groups.append(Group([body], body.options or (), body.num_stages, apart))
    return groups


def occupancy(body: Body, gpu: Gpu) -> int:
    """An estimate of the threads that an SM holds, from the tiles that the body loads."""
    threads = dict(body.options or ()).get("num_warps", _DEFAULT_WARPS) * gpu.warp_size
    registers = min(255, _BASE_REGISTERS + body.effects.tile_bytes // 4 // threads)
    shared_bytes = body.effects.dot_operand_bytes * (body.num_stages or 1)
    programs = gpu.registers_per_sm // (registers * threads)
    programs = min(programs, gpu.shared_bytes_per_sm // max(1, shared_bytes))
    return min(_ENOUGH_THREADS, max(1, programs) * threads)


def _objection(group: Group, body: Body, gpu: Gpu) -> str | None:
    first = group.bodies[0]
    ours, theirs = dict(body.options or group.options), dict(group.options)
    if body.num_stages and group.num_stages:
        ours["num_stages"], theirs["num_stages"] = body.num_stages, group.num_stages
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"{body.name} has {name}={value}, and {first.name} has {theirs.get(name)}"
    for light in first, body:
        heavy = min(*group.bodies, body, key=lambda each: occupancy(each, gpu))
        if occupancy(light, gpu) >= 2 * occupancy(heavy, gpu):
            return (
                f"the registers and shared memory of {heavy.name} would cut the occupancy of "
                f"{light.name} from about {occupancy(light, gpu)} threads on an SM to "
                f"{occupancy(heavy, gpu)}"
            )
    if len(group.bodies) >= MAX_BODIES:
        return f"a launch holds at most {MAX_BODIES} different kernels"
    return None
