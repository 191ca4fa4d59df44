"""Finds the ATen ops behind a callback, and decomposes each until it has a rule."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.compat.torch import decompositions
from tilewright.compat.torch.dispatch import InterceptedOps
from tilewright.compat.torch.schemas import schema_of
from tilewright.compat.torch.tensors import storage_id, tree_leaves
from tilewright.export.lowering.definitions import DEFINITIONS
from tilewright.export.lowering.nodes import NoKernel
from tilewright.export.lowering.source import TYPES
from tilewright.launch import dense_strides
from tilewright.symbolic import expr
from tilewright.symbolic.calls import map_leaves
from tilewright.symbolic.expr import Value
from tilewright.symbolic.program import Buffer, Callback, View
from tilewright.symbolic.recorder import current
from tilewright.symbolic.torch import views
from tilewright.symbolic.torch.encoding import decode, find_function
from tilewright.symbolic.torch.portable import portable, product_shape, torch_name
from tilewright.symbolic.torch.sizes import Sizes

# These have a rule as a whole. Below them is an implementation for the CPU, or a stand-in.
_WHOLE = {"scaled_dot_product_attention", "_grouped_mm", "grouped_mm", "polar", "complex"}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Operator:
    """An op on views. One that works in place has its first argument as its result."""

    name: str
    results: tuple[View, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class _Slot:
    """A view of the callback's value of that number, or else of a temporary."""

    number: int
    layout: View


@dataclass(frozen=True)
class Decomposed:
    """It serves every callback of the same function and layouts."""

    operators: list[Operator]
    temporaries: dict[int, View]
    premises: dict[Value, Value]  # what the path that it was made for knew of some expressions

    def holds(self) -> bool:
        return all(current().simplify(given) == known for given, known in self.premises.items())

    def bound(self, values: Sequence[Any]) -> tuple[list[Operator], list[View]]:
        made = {
            number: replace(layout, buffer=current().allocate(layout.buffer.size_bytes))
            for number, layout in self.temporaries.items()
        }

        def view(leaf: Any) -> Any:
            if not isinstance(leaf, _Slot):
                return leaf
            base = made.get(leaf.number) or values[leaf.number]
            if (start := base.offset) != 0 and base.dtype != leaf.layout.dtype:
                raise NoKernel("it views a tensor as another type")
            return replace(leaf.layout, buffer=base.buffer, offset=leaf.layout.offset + start)

        parts = ((each.name, (each.results, each.args, each.kwargs)) for each in self.operators)
        return [Operator(name, *map_leaves(view, own)) for name, own in parts], [*made.values()]


def decompose(step: Callback, values: Sequence[Any], ruled: Container[str]) -> Decomposed:
    tracer, function = _Tracer(ruled, len(values)), find_function(step.function)
    count = len(values) - step.results
    try:
        with torch.inference_mode(False), torch.no_grad(), tracer.sizes.shapes.faking():
            fakes = [tracer.fake(number, value) for number, value in enumerate(values[:count])]
            args, kwargs = decode(step.recipe["arguments"], fakes, torch.device("cpu"))
            kwargs |= {"device": "cpu"} if kwargs.get("device") is not None else {}
            name, function = torch_name(function), portable(function)
            is_product = product_shape(name, args, kwargs) is not None
            if is_product or name in _WHOLE:
                outcome = function(*args, **kwargs)
                # Other forms of a product are decomposed, so its rule has a name of its own.
                rule = f"plain_{name}" if is_product else name.lstrip("_")
                tracer.add(rule, [outcome], args, kwargs)
            else:
                with InterceptedOps(tracer):
                    outcome = function(*args, **kwargs)
            made = tree_leaves(outcome)
            for number in set(step.written) & set(range(count)):
                tracer.deliver(fakes[number], number, values[number])
            for number, place in enumerate(step.recipe["results"], count):
                tracer.deliver(made[place], number, values[number])
        conditions = [tracer.sizes.ours(guard) for guard in tracer.sizes.shapes.guards()]
    except NoKernel:
        raise
    except LookupError:
        raise NoKernel("torch computes with a number that varies") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:160]
        raise NoKernel(f"torch cannot decompose it ({reason})") from None
    if any(tracer.simplify(each) is not True for each in conditions):
        raise NoKernel("torch decomposes it only for some of the sizes or numbers that vary")
    return tracer.finish()


class _Tracer:
    def __init__(self, ruled: Container[str], first_temporary: int) -> None:
        self.sizes, self._ruled = Sizes(), ruled
        self._operators: list[Operator] = []
        self._numbers: dict[int, int] = {}  # by storage
        self._temporaries: dict[int, View] = {}
        self._delivered: dict[int, int] = {}  # the temporaries that are results themselves
        self._kept: list[torch.Tensor] = []  # so that no storage's id is used again
        self._next, self._depth = first_temporary, 0
        self._premises: dict[Value, Value] = {}

    def simplify(self, value: Value) -> Value:
        if (known := current().simplify(value)) != value:
            self._premises[value] = known
        return known

    def fake(self, number: int, value: Any) -> Any:
        if not isinstance(value, View):
            return self.sizes.scalar(value)
        strides, is_staged = value.strides, views.has_chosen_strides(value)
        if is_staged:  # as capture showed it to torch
            strides = dense_strides(value.shape, views.stride_order(value))
        layout = ([self.sizes.theirs(each) for each in part] for part in (value.shape, strides))
        self._kept.append(fake := torch.empty_strided(*layout, dtype=value.dtype, device="cpu"))
        if is_staged:
            self._copy(self._slot(fake, is_new=True), _Slot(number, replace(value, offset=0)))
        else:
            self._numbers[storage_id(fake)] = number
        return fake

    def deliver(self, fake: torch.Tensor, number: int, value: View) -> None:
        source, to = self._slot(fake), _Slot(number, replace(value, offset=0))
        own = self._temporaries.get(source.number)
        is_same = (
            own is not None
            and source.number not in self._delivered
            and (own.buffer.size_bytes, source.layout.offset) == (value.nbytes, 0)
            and [d for d in source.layout.dims if d[0] != 1] == [d for d in value.dims if d[0] != 1]
        )
        if is_same and value.buffer.role == "temporary" and not views.has_chosen_strides(value):
            self._delivered[source.number] = number
        elif source.number != number:
            self._copy(to, source)

    def finish(self) -> Decomposed:
        def renumbered(leaf: Any) -> Any:
            if isinstance(leaf, _Slot) and leaf.number in self._delivered:
                return replace(leaf, number=self._delivered[leaf.number])
            return leaf

        parts = ((each.name, (each.results, each.args, each.kwargs)) for each in self._operators)
        return Decomposed(
            [Operator(name, *map_leaves(renumbered, own)) for name, own in parts],
            {n: view for n, view in self._temporaries.items() if n not in self._delivered},
            self._premises,
        )

    def __call__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = schema_of(op)
        space, _, name = schema.name.partition("::")
        name = name if name.endswith("__") else name.removesuffix("_")
        if space not in ("aten", "prim", "prims"):
            raise NoKernel(f"`{schema.name}` is a custom op, whose body could not be exported")
        if name == "lift_fresh":  # as of a list that is an index
            self._slot(args[0])
            self._kept.append(fake := torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu"))
            self._numbers[storage_id(fake)] = self._numbers[storage_id(args[0])]
            return fake
        composite = name not in self._ruled and decompositions.composite(op)
        if composite and (outcome := self._inside(composite, args, kwargs)) is not NotImplemented:
            return outcome
        given = {storage_id(t) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        outcome = op(*args, **kwargs)
        results = [each for each in tree_leaves(outcome) if isinstance(each, torch.Tensor)]
        is_view = all(storage_id(each) in given for each in results)
        if torch.Tag.inplace_view in op.tags or (is_view and not schema.written):
            return outcome
        kwargs = {key: value for key, value in kwargs.items() if key not in schema.resized}
        if "empty" in name or name in self._ruled:
            self.add(name, results, args, kwargs)
            return outcome
        found = DEFINITIONS.get(name) or decompositions.functional(op)
        if found is None or self._depth > _MAX_DEPTH:
            raise NoKernel(f"`{schema.name}` has neither a kernel nor a decomposition")
        first_inside = self._next
        if (made := tree_leaves(self._inside(found, args, kwargs)))[0] is NotImplemented:
            raise NoKernel(f"`{schema.name}` has no decomposition for these arguments")
        for result, source in zip(tree_leaves(outcome), made, strict=outcome is not None):
            if result is None or result is source or source is None:
                continue
            is_new, own = storage_id(result) not in self._numbers, self._slot(source)
            to = self._slot(result, is_new=True)
            is_alike = to.layout.dims == own.layout.dims and to.layout.dtype == own.layout.dtype
            if is_new and is_alike and len(made) == 1 and self._is_whole(own, first_inside):
                self._numbers[storage_id(result)] = own.number
                del self._temporaries[to.number]
            else:
                self._copy(to, own)
        return outcome

    def _is_whole(self, slot: _Slot, first: int) -> bool:
        """Whether it is all of a temporary of that number or a later one."""
        if slot.number < first or slot.layout.offset != 0:
            return False
        return bool(self._temporaries[slot.number].buffer.size_bytes == slot.layout.nbytes)

    def _inside(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        with InterceptedOps(self):
            outcome = function(*args, **kwargs)
        self._depth -= 1
        return outcome

    def add(self, name: str, results: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> None:
        def ours(leaf: Any) -> Any:
            if isinstance(leaf, complex):
                raise NoKernel("kernels take no complex scalars")
            if isinstance(leaf, torch.Tensor):
                return self._slot(leaf)
            return self.sizes.ours(leaf) if hasattr(leaf, "node") else leaf

        given = map_leaves(ours, (args, kwargs))
        made: Any = tuple(self._slot(each, is_new=True) for each in results)
        if "empty" not in name:
            self._operators.append(Operator(name, made, *given))

    def _copy(self, to: Any, source: _Slot) -> None:
        self._operators.append(Operator("copy", (to,), (to, source), {}))

    def _slot(self, fake: torch.Tensor, is_new: bool = False) -> _Slot:
        if fake.dtype not in (*TYPES, torch.complex64, torch.complex128):
            raise NoKernel(f"kernels do not compute with {fake.dtype}")
        shape, strides, offset = self.sizes.layout(fake)
        address = expr.symbol("slot", int, origin="address")
        layout = View(Buffer("temporary", 0, address), fake.dtype, shape, strides, offset)
        layout = layout.mapped(self.simplify)
        if (key := storage_id(fake)) not in self._numbers:
            size_bytes = layout.offset_bytes + views.extent_bytes(layout)
            layout = replace(layout, buffer=replace(layout.buffer, size_bytes=size_bytes))
            self._numbers[key], self._temporaries[self._next] = self._next, layout
            self._next += 1
            self._kept.append(fake)
            if not is_new:
                slot: Any = _Slot(self._numbers[key], layout)
                if (value := decompositions.constant_of(fake)) is None:
                    raise NoKernel("torch makes a tensor for it on the host")
                self._operators.append(Operator("literal", (slot,), (value,), {}))
        return _Slot(self._numbers[key], layout)
