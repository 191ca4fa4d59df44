"""Which kernels may start before those that they follow have ended."""

import pytest

from tilewright.compat.triton.overlap import awaits_inputs, overlapping

WAIT, LOAD = "griddepcontrol.wait;", "ld.global.b32 %r1, [%rd1];"
START = ".reg .b32 %r<9>;\n.loc 1 2 3\nld.param.b64 %rd1, [k_param_0]; // ld.global\n"


def kernel(*lines):
    return ".visible .entry k(.param .u64 k_param_0)\n{\n" + START + "\n".join(lines) + "\nret;\n}"


@pytest.mark.parametrize(
    ("before", "is_safe"),
    [
        ("mad.lo.s32 %r1, %r2, 4, %r3; prefetch.global.L2 [%rd1];", True),
        ("@%p1 bra $L__1; prefetch.global.L2 [%rd1]; $L__1:", True),
        ("@%p1 bra $L__past_the_wait;", False),
        ("@%p1 ret;", False),
        ("@%p1", False),
        (LOAD, False),
        ("cp.async.cg.shared.global [%r1], [%rd1], 16;", False),
        ("red.global.add.s32 [%rd1], 1;", False),
    ],
)
def test_a_kernel_gets_a_wait_unless_its_own_comes_first(before, is_safe):
    code = kernel(before, WAIT, LOAD)
    assert awaits_inputs(code) == is_safe
    assert awaits_inputs(overlapping(code))
    assert overlapping(code).count(WAIT) == 2 - is_safe


def test_a_kernel_whose_loads_may_move_is_left_alone():
    code = kernel(WAIT, "ld.global.nc.b32 %r1, [%rd1];")
    assert overlapping(code) == code and not awaits_inputs(code)
