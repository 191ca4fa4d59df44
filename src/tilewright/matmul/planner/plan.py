"""How a matmul is tiled and launched."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from tilewright.support.errors import UsageError
from tilewright.support.formats import require_version

JSON_VERSION = 1
_OPTIONAL_KEYS = {"stream_k": False}


def _one_of(*values: object, default: Any = MISSING) -> Any:
    return _field(values, f"one of {', '.join(map(repr, values))}", default)


def _between(low: int, high: int, *, default: int) -> Any:
    return _field(range(low, high + 1), f"an integer from {low} to {high}", default)


def _field(values: Sequence[Any], description: str, default: Any) -> Any:
    return field(default=default, metadata={"domain": (values, description)})


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every decision that the kernels leave open. docs/matmul.md describes the fields."""

    block_m: int = _one_of(16, 32, 64, 96, 128, 192, 256)
    block_n: int = _one_of(16, 32, 64, 128, 256)
    block_k: int = _one_of(16, 32, 64, 128, 256, 512)
    num_warps: int = _one_of(1, 2, 4, 8, 16, default=4)
    num_stages: int = _between(1, 16, default=3)
    group_m: int = _between(1, 1024, default=8)
    split_k: int = _between(1, 256, default=1)
    stream_k: bool = _one_of(False, True, default=False)
    persistent: bool = _one_of(False, True, default=False)
    tma: bool = _one_of(False, True, default=False)
    swap_operands: bool = _one_of(False, True, default=False)
    epilogue_subtile: int = _one_of(1, 2, 4, default=1)
    fused_scatter: bool = _one_of(False, True, default=False)
    idle_sms: int = _between(0, 4096, default=0)
    # Only AMD GPUs take other values than these defaults.
    xcd_swizzle: int = _between(1, 64, default=1)
    weight_cache_modifier: str = _one_of("", ".cg", default="")
    waves_per_eu: int = _between(0, 8, default=0)
    matrix_instr_nonkdim: int = _one_of(0, 16, 32, default=0)
    kpack: int = _one_of(1, 2, default=1)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_valid_field(name, value)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Plan":
        """The plan in what `tilewright plan --json` wrote."""
        require_version(data, JSON_VERSION, "the plan", "run `tilewright plan --json` again")
        return cls(**{name: data.get(name, _OPTIONAL_KEYS.get(name)) for name in _DOMAINS})


_DOMAINS = {each.name: each.metadata["domain"] for each in fields(Plan)}


def require_valid_field(name: str, value: object) -> None:
    """Raises unless some plan could have this value, whatever the problem and the GPU."""
    if name not in _DOMAINS:
        raise UsageError(f"a plan has no field `{name}`: its fields are {', '.join(_DOMAINS)}")
    values, description = _DOMAINS[name]
    if type(value) is not type(values[0]) or value not in values:
        raise UsageError(f"`{name}` must be {description}, not {value!r}")
