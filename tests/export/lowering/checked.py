"""Runs an export's steps with each generated kernel as an ordinary launch, for a check to see."""

import ctypes
import math
import tempfile
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map

import tilewright as tw
from tests.conftest import ON_GPU
from tilewright.export.capture import capture
from tilewright.export.lowering import launches
from tilewright.export.lowering.paths import Policy
from tilewright.export.plan.kernels import build_kernels
from tilewright.export.targets import parse_target
from tilewright.export.verify.machine import Budget, Machine, Memory
from tilewright.export.verify.samples import Values, accepted_path, taken
from tilewright.launch import Launch
from tilewright.support import trees
from tilewright.symbolic.constants import storage_bytes
from tilewright.symbolic.expr import Expr, Symbol
from tilewright.symbolic.hooks import compiling_for
from tilewright.symbolic.inputs import NumberInput, TensorInput, describe_inputs
from tilewright.symbolic.program import View, buffers_in
from tilewright.symbolic.recorder import current
from tilewright.symbolic.triton.binding import Typed, map_members


class Checked:
    """By default it has the tiles and the plans of an H100. On a real GPU, the library runs."""

    def __init__(self, function, *example, dynamic=False, target="sm_90"):
        self.generated, self.launched, record = {}, [], launches.record_launch

        def remember(*launch):
            record(*launch)
            for _, case in current().steps[-1].cases:
                self.generated[id(case.args)] = case.args, launch

        inputs = describe_inputs(function, example, {}, dynamic)
        with mock.patch.object(launches, "record_launch", remember):
            self.program = capture(function, inputs, parse_target(target), False, Policy(False))
        if ON_GPU and target == "sm_90":
            with tempfile.TemporaryDirectory() as folder:
                options = {"dynamic": dynamic, "graph": True, "callbacks": False}
                self.library = tw.load(tw.export(function, example, path=folder, **options))
        self.state = {each.symbol: each.initial for each in self.program.variables}
        self.constants = {
            each.buffer: storage_bytes(each.storage).cuda().clone()
            for each in self.program.constants
        }

    def assert_compiles(self):
        assert not [each for each in build_kernels(self.program).values() if isinstance(each, str)]

    def __call__(self, *args):
        leaves, values = {}, Values(self.state, self.program.properties.usual)
        trees.flatten(args, "", leaves)
        machine = _OnVirtualGpu(values, self.constants)
        for leaf, given in zip(self.program.inputs.leaves, leaves.values(), strict=True):
            if isinstance(leaf, NumberInput):
                values[leaf.symbol] = given
            elif isinstance(leaf, TensorInput):
                pairs = zip(leaf.view.shape + leaf.view.strides, given.shape + given.stride())  # noqa: B905
                values |= {size: n for size, n in pairs if isinstance(size, Symbol)}
                start = given.storage_offset() * given.itemsize
                machine.tensors[leaf.view.buffer] = storage_bytes(given.untyped_storage())[
                    start:
                ].cuda()
                machine.memory(leaf.view.buffer)
        path = accepted_path(self.program.paths[0], values)
        assert path, "the library would refuse this call"
        self.launched = []
        for step in taken(path.steps, values):
            if isinstance(step, Launch):
                self.launched.append(step.kernel.source.name)
            if ON_GPU:
                continue
            if isinstance(step, Launch) and id(step.args) in self.generated:
                kernel, grid, arguments, options = self.generated[id(step.args)][1]
                kernel[map_members(machine.real, grid)](
                    *map_members(machine.real, tuple(arguments)), **options
                )
            else:
                with compiling_for(self.program.settings[0].gpu):
                    machine.run([step])
                machine.mark_written(set(buffers_in(step)) - self.constants.keys())
        self.state = {symbol: values.after(path)[symbol] for symbol in self.state}
        if ON_GPU:
            return tree_map(torch.Tensor.cpu, self.library(*(each.cuda() for each in args)))
        results = (machine.real(each) for each in path.result)
        return trees.build(
            self.program.results.tree, (r.cpu() if torch.is_tensor(r) else r for r in results)
        )


class _OnVirtualGpu(Machine):
    def __init__(self, values, constants):
        super().__init__({}, values)
        self.budget, self.tensors = Budget(math.inf, math.inf, math.inf), dict(constants)

    def memory(self, buffer):
        if buffer not in self.tensors:
            size_bytes = self.number(buffer.size_bytes)
            self.tensors[buffer] = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
        if buffer not in self.memories:
            own = self.tensors[buffer]
            content = (ctypes.c_uint8 * len(own)).from_address(own.data_ptr() or 256)
            self.place(buffer, Memory(np.frombuffer(content, np.uint8), 0, len(own)))
        return self.memories[buffer]

    def mark_written(self, buffers):
        for buffer in buffers:
            self.tensors[buffer].copy_(torch.from_numpy(self.content(buffer).copy()))

    def real(self, given):
        given = given.value if isinstance(given, Typed) else given
        if not isinstance(given, View):
            return self.number(given) if isinstance(given, Expr) else given
        self.memory(given.buffer)
        view, whole = given.mapped(self.number), self.tensors[given.buffer]
        whole = whole[: len(whole) // view.dtype.itemsize * view.dtype.itemsize]
        whole = whole.view(view.dtype) if len(whole) else whole.new_empty(0, dtype=view.dtype)
        return whole.as_strided(view.shape, view.strides, whole.storage_offset() + view.offset)
