"""What cannot be exported is refused before anything is built."""

import inspect

import pytest
import torch

import tilewright as tw
from tests.export.kernels import add, add_kernel, total
from tests.export.test_functions import gather_kernel

pytestmark = pytest.mark.any_triton
X = torch.zeros(4)
kept = []


def branches_on_a_tensor(x):
    return x if total(x) else None  # here


def branches_on_an_item(x):
    return x if total(x).item() > 0 else None  # here


def hides_the_refusal(x):
    try:
        return list(range(total(x.int()).item()))  # here
    except Exception:
        return x


def has_a_constexpr_of_data(x):
    add_kernel[(1,)](x, x, x, 4, 1.0, total(x.int()).item())  # here


def keeps_a_tensor(x):
    kept.append(x.clone())  # here


def selects_by_a_mask(x):
    return x[x.bool()]  # here


def runs_a_callback_under_autocast(x):
    with torch.autocast("cuda"):
        return x @ x  # here


def resizes(x):
    return x.clone().resize_(3)  # here


def gives_torch_a_flag_that_varies(x):
    return x.sum(0, keepdim=total(x).item() > 0)  # here


def does_not_compile(x):
    add_kernel[(1,)](x, x, x, 4, 1.0, 3)  # here


def follows_addresses_of_this_process(x, table=torch.tensor([X.data_ptr()])):  # noqa: B008
    gather_kernel[(1,)](table, x, 4, 4)  # here


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (branches_on_a_tensor, "control flow depends on the contents of a tensor"),
        (branches_on_an_item, "control flow depends on the contents of a tensor"),
        (hides_the_refusal, "depends on the contents of a tensor"),
        (has_a_constexpr_of_data, "a constexpr depends on the contents"),
        (keeps_a_tensor, "keeps this tensor for later"),
        (selects_by_a_mask, "has a size or a value that depends on the contents"),
        (runs_a_callback_under_autocast, "runs under autocast"),
        (resizes, "resizes a tensor"),
        (gives_torch_a_flag_that_varies, "takes no number that varies here.*keepdim"),
        (does_not_compile, "power of 2"),
        (follows_addresses_of_this_process, "holds addresses of this process"),
    ],
)
def test_a_refusal_has_the_line(function, words, tmp_path):
    lines, first = inspect.getsourcelines(function)
    line = first + next(n for n, text in enumerate(lines) if "# here" in text)
    with pytest.raises(tw.UnsupportedError, match=rf"(?s)test_refusals.py:{line}: .*{words}"):
        tw.export(function, (X,), target="cpu", path=tmp_path / "new" / "export")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"path": None}, "give the `path`"),
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"target": "sm_90,gfx942"}, "one of cuda, hip and cpu"),
        ({"example_args": (X,)}, "missing a required argument: 'y'"),
        ({"example_args": (X, object())}, "`y` is a object"),
        ({"example_args": (X, X.to_sparse())}, "`y` is sparse"),
        ({"dynamic": "x"}, "`dynamic` must be True, False, a dict or a list"),
        ({"dynamic": {"z": True}}, "names 'z', but the arguments are: x, y"),
        ({"dynamic": {"x": [1]}}, "axis 1 of `x`, which has 1 axes"),
        ({"dynamic": {"x": {0: range(5, 9)}}}, "is 4 in the example, but .* from 5 to 8"),
        ({"dynamic": {"x": {0: 1.5}}}, "give True, a name, a range"),
        ({"example_args": (X, X[1:]), "dynamic": [["n"], ["n"]]}, "'n' is 4 elsewhere"),
    ],
)
def test_wrong_options(options, words, tmp_path):
    with pytest.raises(tw.TilewrightError, match=words):
        tw.export(add, **{"example_args": (X, X), "target": "cpu", "path": tmp_path, **options})
