"""Seeded kernels, each with what numpy says that its programs access.

One source runs twice: under Triton, and with a small `tl` made of numpy.
"""

import inspect
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

_SOURCE = """\
import triton
import triton.language as tl


@triton.jit
def fetch(pointer, mask):
    return tl.load(pointer, mask, 0)


@triton.jit
def kernel(table, dense, view, out, sums, n):
"""
STORAGE = 400  # elements under each tensor
# The shape, the strides and the storage offset of each tensor.
VIEWS = {
    "table": ((STORAGE,), (1,), 0),
    "dense": ((4, 10, 10), (100, 10, 1), 0),
    "view": ((7, 12), (2, 24), 30),
    "out": ((20, 18), (20, 1), 1),
    "sums": ((STORAGE,), (1,), 0),
}


@dataclass
class Expected:
    kind: str
    tensor: str
    line: int
    offsets: np.ndarray
    mask: np.ndarray | None
    outside_storage: np.ndarray
    outside_view: np.ndarray
    loaded: np.ndarray | None


class Case:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.grid = tuple(rng.randint(1, most) for most in (3, 2, 2))
        self.n = rng.randint(2, 60)
        self.shape = tuple(rng.choice((1, 2, 4, 8, 16)) for _ in range(rng.randint(1, 3)))
        self.storages = {
            name: np.random.default_rng([seed, i]).integers(0, 99, STORAGE, np.int32)
            for i, name in enumerate(VIEWS)
        }
        self.names = [f"tl.program_id({axis})" for axis in range(3)] + ["n"]
        for dim, size in enumerate(self.shape):
            place = ", ".join(":" if d == dim else "None" for d in range(len(self.shape)))
            self.names += [f"tl.arange(0, {size})[{place}]"] * 3
        lines = [line for step in range(8) for line in self._statement(step)]
        self.source = _SOURCE + "".join(f"    {line}\n" for line in lines)

    def _index(self):
        """Never negative, where C and Python would divide differently."""
        a, b, c = (self.rng.choice(self.names) for _ in range(3))
        k = self.rng.choice((2, 3, 10, 24))
        affine = [f"({a} * {k} + {b})", f"({a} + {b} * {k} + {c})"] * 2
        others = [f"(({a} + {b}) % {k})", f"({a} * 7 // {k})", f"tl.where({a} < {k}, {b}, {c})"]
        return self.rng.choice(affine + others)

    def _statement(self, step):
        rng = self.rng
        at = rng.choice(["{} + turn", "{} - 9", "390 - {}"]).format(self._index())
        tests = [f"({self._index()} {rng.choice(('<', '>=', '!='))} n)" for _ in range(2)]
        mask = rng.choice([None, tests[0], " & ".join(tests), " | ".join(tests)])
        whole = f"tl.broadcast_to({at}, {self.shape})"
        source = rng.choice(("dense", "view"))
        action = rng.choice(
            [
                f"unused = tl.load({source} + {whole}, {mask})",
                f"unused = fetch({source} + {whole}, {tests[1]})",
                f"tl.store(out + {whole}, {step}, {mask})",
                f"tl.atomic_add(sums + {whole}, 1, {mask})",
            ]
        )
        if action.startswith("unused"):
            action = action.replace("unused", f"unused{step}")
        lines = [f"for turn in range({rng.choice(('1', '2', 'n % 3'))}):", f"    {action}"]
        if rng.random() < 0.4:
            lines.append(f"read{step} = tl.load(table + {self._index()} % {STORAGE})")
            self.names.append(f"read{step}")
        return lines

    def launch(self, load_module):
        import torch

        tensors = [
            torch.from_numpy(self.storages[name]).cuda().as_strided(*VIEWS[name]) for name in VIEWS
        ]
        load_module(self.source).kernel[self.grid](*tensors, self.n)

    def expected(self, program):
        accesses = []

        def access(kind, pointer, mask):
            offsets = np.asarray(pointer.offsets)
            live = np.broadcast_to(True if mask is None else mask, offsets.shape)
            places = offsets + VIEWS[pointer.name][2]
            inside = (places >= 0) & (places < STORAGE)
            in_view = np.isin(offsets, offsets_of(pointer.name))
            stored = self.storages[pointer.name][places.clip(0, STORAGE - 1)]
            loaded = np.where(live & inside, stored, 0).astype(np.int64)
            line = inspect.currentframe().f_back.f_back.f_lineno
            accesses.append(
                Expected(
                    *(kind, pointer.name, line, offsets, None if mask is None else live),
                    *(live & ~inside, live & inside & ~in_view, loaded if kind == "load" else None),
                )
            )
            return loaded

        tl = SimpleNamespace(
            program_id=lambda axis: np.int64(program[axis]),
            arange=np.arange,
            where=np.where,
            broadcast_to=np.broadcast_to,
            load=lambda pointer, mask=None, other=0: access("load", pointer, mask),
            store=lambda pointer, value, mask: access("store", pointer, mask),
            atomic_add=lambda pointer, value, mask: access("atomic", pointer, mask),
        )
        scope = {"tl": tl, "triton": SimpleNamespace(jit=lambda function: function)}
        exec(self.source.replace("import", "#"), scope)
        scope["kernel"](*map(_Pointer, VIEWS), self.n)
        return accesses

    def programs(self):
        return [(x, y, z) for z, y, x in np.ndindex(*self.grid[::-1])]

    def write_counts(self, name):
        offsets = offsets_of(name)
        counts = np.zeros(offsets.shape, int)
        for program in self.programs():
            for each in self.expected(program):
                if each.tensor == name:
                    written = each.offsets if each.mask is None else each.offsets[each.mask]
                    counts += (offsets[..., None] == written.ravel()).sum(-1)
        return counts


@dataclass
class _Pointer:
    name: str
    offsets: object = 0

    def __add__(self, offsets):
        return _Pointer(self.name, self.offsets + offsets)


def offsets_of(name):
    shape, strides, _ = VIEWS[name]
    return np.tensordot(strides, np.indices(shape), 1)


def sector_efficiency(access):
    live = access.offsets if access.mask is None else access.offsets[access.mask]
    elements = set((live + VIEWS[access.tensor][2]).ravel().tolist())
    sectors = {math.floor(element * 4 / 32) for element in elements}
    return len(elements) * 4 / (32 * len(sectors)) if elements else None
