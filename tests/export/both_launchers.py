"""Runs one function through Triton's own launcher and through its export, on the stand-in driver.

A script, since a process can load only one libcuda. Memory is the host's, and no kernel runs.
"""

import ctypes
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra.cuda import gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from benchmarks.exported.subjects import dot_kernel, overlapped_kernel
from tests.export import kernels
from tests.export.stand_in import calls_in
from tilewright.compat.fast import relaunch
from tilewright.compat.triton import device_code
from tilewright.export import api
from tilewright.export.library import loader
from tilewright.hardware import find_gpu


def function(x, whole, real, r):
    n, is_hopper = -(2**40), torch.cuda.get_device_capability() >= (9, 0)
    kernels.scalars(x, n, r, True, whole, real)
    kernels.doubled_by_tiles(x, real.view(torch.float32)[:512].view(16, 32))
    if is_hopper:
        halves = whole.view(torch.float16)
        dot_kernel[(1, 2)](
            halves, halves, real, 64, 256, 128, num_ctas=2, launch_cooperative_grid=True
        )
        overlapped_kernel[(0,)](real, real, 8, 32, launch_pdl=True)
        overlapped_kernel[(3,)](real, real, 8, 32, launch_pdl=True, num_warps=1)


def logged(action):
    log = Path(os.environ["STAND_IN_LOG"])
    before = len(calls_in(log)) if log.exists() else 0
    action()
    return calls_in(log)[before:]


def launches(folder):
    def aligned(function):
        def wrapper(*args):
            assert all(each.data_ptr() % 16 == 0 for each in args[:3])  # for fewer kernels
            function(*args)

        return wrapper

    args = torch.zeros(16, 32), torch.zeros(1 << 14).long(), torch.zeros(1 << 15).double(), 0.1
    with mock.patch.object(device_code, "overlapping", str):  # to compare the code
        exported = tw.export(aligned(function), args, target="sm_80,sm_90", path=folder / "export")
    driver, found = CudaDriver(), {}
    triton.runtime.driver.set_active(driver)
    for index, sm in enumerate((80, 90)):
        os.environ["STAND_IN_SM"] = str(sm)
        library = tw.load(shutil.copytree(folder / "export", folder / f"copy{sm}"))
        torch.cuda.get_device_capability = lambda device=None, sm=sm: divmod(sm, 10)
        driver.get_device_capability = torch.cuda.get_device_capability
        driver.get_current_device = lambda index=index: index
        driver.get_current_stream = lambda device: 0
        found[sm] = logged(lambda: function(*args)), logged(lambda: library(*args))  # noqa: B023
    os.environ["STAND_IN_SM"] = "120"
    try:
        tw.load(folder / "export")(*args)
    except tw.SetupError as error:
        found["error"] = str(error)
    os.environ["STAND_IN_SM"] = "90"
    try:
        with mock.patch.dict(os.environ, STAND_IN_OLD_DRIVER="11080"):
            tw.load(shutil.copytree(folder / "export", folder / "unloaded"))(*args)
    except tw.SetupError as error:
        found["old driver"] = exported.driver, str(error)
    return found


@triton.jit
def mixed_kernel(tiles, pair, absent, n, BLOCK: tl.constexpr):
    tl.store(pair[0] + tl.arange(0, BLOCK), tiles.load([n]) + pair[1])


def relaunching():
    """Triton's launcher and a `Relauncher`, on tensors that are new and that are seen again."""

    def arrange(tensors):
        return TensorDescriptor.from_tensor(tensors[0], [16]), (tensors[1], 2.5), tensors[2], 3, 16

    x, y = torch.zeros(2, 64)
    compiled, calls = mixed_kernel[(2,)](*arrange((x, y, None))), [(x, y, None), (y, x, None)] * 3
    again = relaunch.Relauncher(compiled, (2, 1, 1), arrange)
    with mock.patch.object(relaunch, "raw_stream", lambda device: 0):
        ours = logged(lambda: [again(0, tensors) for tensors in calls])
    assert len(relaunch._calls) == 2 and all(relaunch._calls.values())
    return logged(lambda: [compiled[2, 1, 1](*arrange(tensors)) for tensors in calls]), ours


def tuning(folder):
    with (
        mock.patch.object(api, "local_gpu", lambda: find_gpu("h100")),
        mock.patch.object(api, "_copy_on_gpu", torch.clone),
    ):
        x, options = torch.zeros(64), {"target": "sm_90", "path": folder / "tuned"}
        at_export = logged(lambda: tw.export(kernels.increment, (x,), **options))
    return at_export, logged(lambda: tw.load(folder / "tuned")(x))


@triton.jit
def early_kernel(x):
    value = tl.load(x)
    gdc_wait()
    tl.store(x + 1, value)


def in_graph(folder):
    def chain(x):
        assert x.data_ptr() % 16 == 0
        for is_dependent in False, False, True, True:
            early_kernel[(1,)](x, launch_pdl=is_dependent)

    x, options = torch.zeros(2), {"target": "sm_90", "graph": True, "path": folder / "graph"}
    return logged(lambda: tw.load(tw.export(chain, (x,), **options))(x))


if __name__ == "__main__":
    ctypes.CDLL("libcuda.so.1")
    loader.Library._device_of = lambda self, devices: torch.device("cpu")
    found = launches(folder := Path(sys.argv[1]))
    found["in graph"] = in_graph(folder)
    print(json.dumps({**found, "relaunching": relaunching(), "tuning": tuning(folder)}))
