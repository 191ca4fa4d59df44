"""`tw.matmul` against torch."""

import functools

import pytest
import torch

import tilewright as tw
from tests.matmul.oracle import activate, assert_close, ragged_product, randn, random_mxfp4

pytestmark = [pytest.mark.any_triton, pytest.mark.usefixtures("cuda")]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALL = {"block_m": 64, "block_n": 64, "block_k": 64}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 65), (130, 144, 200)])
def test_shapes_and_dtypes(shape, dtype):
    m, n, k = shape
    a, b = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)
    result = tw.matmul(a, b)
    assert result.dtype == dtype
    assert_close(result, a.double() @ b.double())


LAYOUTS = {
    "rows": lambda rows, columns: randn(rows, columns),
    "columns": lambda rows, columns: randn(columns, rows).T,
    "strided": lambda rows, columns: randn(2 * rows, 3 * columns)[::2, ::3],
    "offset": lambda rows, columns: randn(rows, columns + 8)[:, 1:-7],
    "repeated": lambda rows, columns: randn(1, columns).expand(rows, columns),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_either_operand(layout):
    a, b = LAYOUTS[layout](72, 136), LAYOUTS[layout](136, 80)
    for left, right in (a, b.contiguous()), (a.contiguous(), b):
        assert_close(tw.matmul(left, right), a.double() @ b.double())


@pytest.mark.parametrize(
    "plan",
    [
        {"tma": False},
        {"tma": False, "persistent": True, "idle_sms": 100},
        {"split_k": 3},
        {"split_k": 7, "tma": False},  # some splits are all padding
        {"split_k": 2, "persistent": True, "idle_sms": 101},
        {"persistent": True, "idle_sms": 101, "epilogue_subtile": 2, "group_m": 3},
        {"epilogue_subtile": 4, "swap_operands": True},
        {"stream_k": True, "idle_sms": 119},  # three waves, and 11 tiles in strips of 5
        {"block_m": 192, "epilogue_subtile": 2},
        {"block_m": 96, "swap_operands": True, "split_k": 2},
    ],
    ids=str,
)
def test_every_kind_of_plan_gives_the_same_epilogue(plan):
    a, b, bias = randn(2, 300, 200), randn(2, 272, 200).mT, randn(2, 272)
    result = tw.matmul(
        a, b, bias=bias, activation="swiglu", swiglu_layout="interleaved", plan=SMALL | plan
    )
    assert_close(result, activate(a.double() @ b.double() + bias[:, None], "swiglu"))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_bias_activation_and_out_dtype(activation):
    a, b, bias = randn(20, 64) / 8, randn(64, 48), randn(48, dtype=torch.float32)
    result = tw.matmul(a, b, bias=bias, activation=activation, out_dtype=torch.float32)
    assert_close(result, activate(a.double() @ b.double() + bias, activation))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((32,), (32,)),
        ((32,), (3, 32, 16)),
        ((2, 5, 32), (32, 16)),
        ((2, 1, 5, 32), (3, 32, 16)),
        ((3, 5, 32), (1, 32, 16)),
        ((0, 32), (32, 16)),
        ((5, 32), (32, 0)),
        ((5, 0), (0, 16)),
        ((0, 5, 32), (0, 32, 16)),
    ],
)
def test_broadcasting_and_empty_shapes_follow_torch(left, right):
    a, b = randn(*left), randn(*right)
    assert_close(tw.matmul(a, b), a.double() @ b.double())


def test_tf32_follows_torch():
    a, b = randn(70, 96, dtype=torch.float32), randn(96, 80, dtype=torch.float32)
    assert_close(tw.matmul(a, b), a.double() @ b.double())
    torch.set_float32_matmul_precision("high")
    try:
        rounded = tw.matmul(a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(rounded, a.double() @ b.double(), 3e-3)
    assert not torch.equal(rounded, tw.matmul(a, b))


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "limit"),
    [(E4M3, E4M3, 128), (E5M2, E4M3, 512), (torch.bfloat16, E4M3, 32)],
)
def test_fp8_with_scales_for_rows_and_columns(a_dtype, b_dtype, limit):
    a, b = randn(40, 320, dtype=a_dtype), randn(80, 320, dtype=b_dtype).T
    a_scale, b_scale = randn(40, 1, dtype=torch.float32), randn(80, dtype=torch.float32)
    result = tw.matmul(a, b, a_scale=a_scale, b_scale=b_scale, max_num_imprecise_acc=limit)
    assert result.dtype == torch.bfloat16
    assert_close(result, (a.double() * a_scale) @ (b.double() * b_scale))


@pytest.mark.parametrize(("block_m", "block_k"), [(128, 128), (64, 256), (16, 256)])
def test_fp8_in_halves_has_the_bits_of_the_whole(block_m, block_k):
    a, b = randn(150, 704, dtype=E4M3), randn(136, 704, dtype=E4M3).T
    tile = {"block_m": block_m, "block_n": 128, "num_warps": 4, "split_k": 1}
    product = functools.partial(tw.matmul, a, b, out_dtype=torch.float32)
    result = product(plan=tile | {"block_k": block_k})
    assert_close(result, a.double() @ b.double(), 1e-3)
    assert torch.equal(result, product(plan=tile | {"block_k": 128, "tma": False}))


@pytest.mark.parametrize("split_k", [1, 2])
def test_quantised_output_is_scaled_and_saturates(split_k):
    a, b, scale = randn(40, 128), randn(128, 64), torch.tensor(0.04, device="cuda")
    result = tw.matmul(a, b, out_dtype=E4M3, out_scale=scale, plan={"split_k": split_k})
    exact = a.double() @ b.double() / scale
    assert exact.max() > 448
    assert_close(result, exact.clamp(-448, 448))


@pytest.mark.parametrize(("m", "dtype"), [(5, torch.bfloat16), (200, torch.float16)])
def test_mxfp4_weights(m, dtype):
    a, (packed, scales, values) = randn(m, 352, dtype=dtype), random_mxfp4(k=352, n=72)
    b, b_scale = packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert_close(tw.matmul(a, b, b_scale=b_scale), a.double() @ values.double())


@pytest.mark.parametrize(
    "plan",
    [{}, {"split_k": 2}, {"fused_scatter": False}, {"persistent": True, "idle_sms": 101}],
    ids=str,
)
def test_ragged_with_gather_and_weighted_scatter(plan):
    counts = [0, 70, 1, 0, 129, 0]
    a, b, bias, weights = randn(50, 136), randn(6, 400, 136).mT, randn(6, 400), randn(200)
    gather, scatter = torch.randint(50, (200,), device="cuda"), torch.randperm(200, device="cuda")
    result = tw.matmul(
        a,
        b,
        bias=bias,
        activation="gelu",
        rows_per_expert=torch.tensor(counts, device="cuda"),
        gather=gather,
        scatter=scatter,
        row_weights=weights,
        plan={"block_m": 32, "block_n": 64} | plan,
    )
    expected = activate(ragged_product(a[gather], b, counts, bias), "gelu") * weights[:, None]
    assert_close(result[scatter], expected)


@pytest.mark.parametrize("split_k", [1, 2])
def test_counts_may_leave_rows_over(split_k):
    a, b, counts = randn(20, 128), randn(2, 128, 32), torch.tensor([3, 4], device="cuda")
    result = tw.matmul(a, b, rows_per_expert=counts, plan={"split_k": split_k})
    assert_close(result[:7], ragged_product(a[:7], b, [3, 4]))


def test_offsets_beyond_32_bits():
    a = torch.empty(3, 2**30 + 8, device="cuda", dtype=torch.bfloat16)[:, :64].copy_(randn(3, 64))
    expected = a.double() @ a.double().T
    for tma in True, False:
        assert_close(tw.matmul(a, a.T, plan={"tma": tma}), expected)


def test_a_repeated_call_reads_its_own_tensors():
    for _ in range(3):
        a, b = randn(20, 64), randn(64, 48)
        assert_close(tw.matmul(a, b), a.double() @ b.double())


def test_batch_invariant_rows_do_not_depend_on_their_company():
    a, b = randn(600, 1024), randn(64, 1024).T
    whole = tw.matmul(a, b, out_dtype=torch.float32, batch_invariant=True)
    for m in 1, 70:
        part = tw.matmul(a[-m:], b, out_dtype=torch.float32, batch_invariant=True)
        assert torch.equal(part, whole[-m:])


@pytest.mark.options(target="a100")
def test_a_gpu_without_tma():
    a, b = randn(70, 200), randn(200, 80)
    assert_close(tw.matmul(a, b), a.double() @ b.double())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"a": [1.0]}, "`a` must be a tensor"),
        (lambda: {"a": randn(4, 32).cpu()}, "`a` is on cpu"),
        (lambda: {"b": randn(32, 16).cpu()}, "`b` is on cpu, but `a` is on cuda"),
        (lambda: {"b": randn(31, 16)}, "`a` has 32 columns, but `b` has 31 rows"),
        (lambda: {"b": randn(32, 16).float()}, "`b` is torch.float32"),
        (lambda: {"a": randn(4, 32).int()}, "`a` must be one of"),
        (lambda: {"a": randn(2, 4, 32), "b": randn(3, 32, 16)}, "do not broadcast"),
        (lambda: {"b": randn(16, 16).to(torch.uint8)}, "`b_scale` must be"),
        (lambda: {"bias": randn(15)}, r"`bias` must have shape \[16\]"),
        (lambda: {"a_scale": randn(4)}, "`a_scale` has shape"),
        (lambda: {"out_scale": 2.0}, "`out_scale` must be a tensor"),
        (lambda: {"out_dtype": torch.int8}, "`out_dtype` must be"),
        (lambda: {"activation": "softplus"}, "`activation` must be"),
        (lambda: {"activation": "swiglu"}, "needs `swiglu_layout`, not None: 'interleaved' if"),
        (lambda: {"activation": "clamped_swiglu", "swiglu_layout": "cat"}, "not 'cat'"),
        (lambda: {"swiglu_layout": "stacked"}, "`swiglu_layout` is given, but"),
        (lambda: {"gather": randn(4)}, "`gather` must be one of"),
        (lambda: {"scatter": randn(5).int()}, r"`scatter` must have shape \[4\]"),
        (lambda: {"rows_per_expert": randn(2).int()}, r"`b` \[experts, k, n\]"),
        (lambda: {"plan": "fast"}, "`plan` must be a Plan"),
        (lambda: {"plan": {"kpack": 2}}, "kpack=2 cannot apply"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.matmul(**{"a": randn(4, 32), "b": randn(32, 16), **arguments()})


@pytest.mark.parametrize("kind", ["tensor", "row"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_computed_scale_takes_the_peak_to_the_top_of_the_range(kind, dtype):
    a, b = randn(2, 9, 32), randn(32, 2100)
    a[0, 3] = 0
    exact = a.double() @ b.double()
    out, scale = tw.matmul(a, b, out_scale=kind, out_dtype=dtype)
    peaks = exact.abs().amax(-1, keepdim=True) if kind == "row" else exact.abs().max()
    assert out.dtype == dtype
    assert_close(scale, torch.where(peaks == 0, 1, peaks / torch.finfo(dtype).max))
    assert_close(out.double() * scale, exact, torch.finfo(dtype).eps / 2)


def test_a_computed_scale_leaves_out_rows_that_no_expert_owns():
    a, b, scatter = randn(12, 32), randn(2, 32, 32), torch.randperm(12, device="cuda")
    counts = scatter.new_tensor([3, 4])
    scatter[1::2] -= 12
    out, scale = tw.matmul(a, b, rows_per_expert=counts, scatter=scatter, out_scale="tensor")
    exact = ragged_product(a[:7], b, [3, 4])
    assert_close(scale, exact.abs().max() / 448)
    assert_close(out.double()[scatter[:7]] * scale, exact, 1 / 16)


@pytest.mark.parametrize("tma", [False, True])
def test_mxfp4_with_and_without_tma(tma):
    a, (b, scale, values) = randn(70, 96), random_mxfp4(k=96, n=80)
    result = tw.matmul(a, b, b_scale=scale, plan={"tma": tma, "block_m": 64, "block_n": 64})
    assert_close(result, a.double() @ values.double())


def test_every_mxfp4_value_is_decoded_exactly_at_every_scale():
    packed = torch.arange(256, device="cuda", dtype=torch.uint8).view(2, 128).repeat(125, 1)
    scales = torch.arange(3, 253, device="cuda", dtype=torch.uint8)[:, None].repeat(1, 8)
    eye = torch.eye(256, device="cuda", dtype=torch.bfloat16)
    plan = {"block_m": 64, "block_n": 64, "block_k": 128, "split_k": 1}
    ours, tritons = (
        tw.matmul(eye, packed.T, b_scale=scales.T, plan=plan | {"swap_operands": swap})
        for swap in (True, False)
    )
    assert torch.equal(ours, tritons)
