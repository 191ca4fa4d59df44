"""Keeps each tensor as a formula for as long as it can, so that those who read it compute it."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace

import torch

from tilewright.export.lowering import nodes, parts
from tilewright.export.lowering.launches import Launches
from tilewright.export.lowering.nodes import Coordinates, Node, NoKernel
from tilewright.export.lowering.parts import Part, Write
from tilewright.symbolic.expr import Value
from tilewright.symbolic.program import Buffer, View
from tilewright.symbolic.recorder import current
from tilewright.symbolic.torch import views

Element = Callable[[Coordinates], Node]
# For each place of a loop: where to write, what, and whether to.
Scattered = Callable[[Coordinates], tuple[Coordinates, Node, Node | bool]]

_MAX_TERMS, _MAX_DEPTH = 256, 24  # of the formulas that one kernel inlines


@dataclass(eq=False)
class Version:
    """The contents of a buffer between two writes."""

    serial: int
    buffer: Buffer  # where it is, or would go
    layout: View | None = None  # dense, and all of the buffer
    element: Element | None = None  # None once it is in memory
    sources: list["Version"] = field(default_factory=list)  # one for each read

    def cost(self) -> tuple[int, int]:
        """How many formulas it inlines, and how deeply."""
        inner = [source.cost() for source in self.sources if source.element]
        return 1 + sum(n for n, _ in inner), 1 + max((depth for _, depth in inner), default=0)


class Tensors:
    def __init__(self, launches: Launches, last_uses: dict[Buffer, float]) -> None:
        self.launches = launches
        self.now = 0  # the number of the op that is being lowered
        self.layouts: dict[Buffer, View] = {}  # of the temporaries, as they were allocated
        self.shared_operands: set[Buffer] = set()  # on the left of several products
        self._last_uses = last_uses
        self._derived: dict[tuple[View, object], View] = {}
        self._versions: dict[Buffer, Version] = {}
        self._lazy: dict[Buffer, Version] = {}
        self._serials = itertools.count()
        self._probed: list[Version] | None = None
        self._visits: dict[tuple[Version, Node], Node] = {}  # by the offset in its buffer

    def temporary(self, shape: Sequence[Value], dtype: torch.dtype) -> View:
        view = current().empty(shape, dtype)
        self._last_uses[view.buffer] = self.now
        return view

    def read(self, view: View) -> Element:
        """The elements as they are now, whenever they are computed."""
        version = self._version(view.buffer)
        if version.element and version.layout and version.layout.dtype != view.dtype:
            self._store(version)

        def element(at: Coordinates) -> Node:
            offset = nodes.offset_of(view, at)
            if self._probed is not None:
                self._probed.append(version)
            elif version.element:
                return self._inlined(version, nodes.shifted(offset, view.offset))
            return nodes.node("load", view.dtype, _pointer(view, version.buffer), offset)

        return element

    def write(self, view: View, element: Element) -> None:
        def converted(at: Coordinates) -> Node:
            return nodes.cast(element(at), view.dtype)

        if view.numel == 0:
            return
        if (lazy := self._as_formula(view, converted)) is None:
            order = views.stride_order(view)
            return self.scatter(view, view.shape, lambda at: (at, converted(at), True), order=order)
        version = Version(next(self._serials), view.buffer, *lazy)
        self._probed = version.sources
        try:
            lazy[1](nodes.axes_of(lazy[0].shape))
        finally:
            self._probed = None
        self._versions[view.buffer] = self._lazy[view.buffer] = version
        terms, depth = version.cost()
        if terms > _MAX_TERMS or depth > _MAX_DEPTH:
            self._store(version)

    def computed(self, shape: Sequence[Value], dtype: torch.dtype, element: Element) -> View:
        self.write(view := self.temporary(shape, dtype), element)
        return view

    def reduced(self, shape: Sequence[Value], dtype: torch.dtype, make: "Owned") -> Element:
        """A reduction or a product. `make` is also given the owner, to name in its node."""
        view = self.temporary(shape, dtype)
        owner = parts.Owner(view.numel)
        self.write(view, lambda at: make(at, owner))
        owner.version = self._version(view.buffer)
        return self.read(view)

    def scatter(
        self,
        view: View,
        shape: Sequence[Value],
        scattered: Scattered,
        adds: bool = False,
        order: Sequence[int] | None = None,
    ) -> None:
        """Writes memory, once for each place of a loop of that shape."""
        self.before_writing(view.buffer)
        at = nodes.axes_of(shape)

        def main() -> Write:
            to, value, condition = scattered(at)
            offset, value = nodes.offset_of(view, to), nodes.cast(value, view.dtype)
            return Write(_pointer(view, view.buffer), offset, value, condition, adds)

        part, stored = self._part([at[n] for n in order or range(len(at))], main, None)
        if not parts.overwrites_its_input(part):
            return self._launch(part, stored)
        write = main()  # each lane must first read all that it needs

        def staged(choose: Callable[[Coordinates], Node], dtype: torch.dtype) -> Element:
            return self.read(self.stored(self.computed(shape, dtype, choose)))

        values = staged(lambda own: scattered(own)[1], view.dtype)
        if not any(each.op == "load" for each in nodes.below(write.offset, *write.conditions)):
            return self.scatter(view, shape, lambda own: _with(scattered(own), values(own)), adds)
        raise NoKernel("it writes memory that may hold its own indices")

    def stored(self, view: View) -> View:
        """The view, once its contents are in its own memory."""
        self._store(self._version(view.buffer))
        return view

    def in_memory(self, view: View) -> View:
        """A view of the same elements. If it is a mere copy, that is its source."""
        return self.as_view(self.read(view), view.shape, view.dtype) or self.stored(view)

    def as_view(self, element: Element, shape: Sequence[Value], dtype: torch.dtype) -> View | None:
        self._visits = {}
        found = element(at := nodes.axes_of(shape))
        if found.op != "load" or found.dtype != dtype:
            return None
        pointer, (start, *terms) = found.args[0], found.args[1].args
        strides = dict(terms)
        if any(atom.op != "axis" or nodes.least(step) < 0 for atom, step in terms):
            return None
        steps = [strides.get(each.operands[0], 0) if each.operands else 0 for each in at]
        return pointer.with_dims(list(zip(shape, steps, strict=True)), start)

    def external(
        self,
        record: Callable[[], object],
        reads: Iterable[View | None],
        writes: Iterable[View | None],
        kind: Hashable = None,
    ) -> None:
        """Steps that are no parts. What they read is in memory."""
        written = [each for each in writes if each]
        for view in written:
            self.before_writing(view.buffer)
        self.launches.add_steps(record, [each for each in reads if each], written, kind)

    def is_stored(self, view: View) -> bool:
        return self._version(view.buffer).element is None

    def is_free(self, view: View) -> bool:
        """Whether it is all of a temporary that nothing has written."""
        is_unwritten = view.buffer.role == "temporary" and view.buffer not in self._versions
        return is_unwritten and is_whole(view)

    def remembered(self, view: View, key: object, derive: Callable[[], View]) -> View:
        """Something in memory that follows from a view's, until that is written."""
        if (view, key) not in self._derived:
            self._derived[view, key] = derive()
        return self._derived[view, key]

    def before_writing(self, buffer: Buffer) -> None:
        """Computes all that is still wanted and would be computed from its present contents."""
        self._store(self._version(buffer))
        for key in [key for key in self._derived if parts.may_overlap(key[0].buffer, buffer)]:
            del self._derived[key]
        for version in self._live(self.now):
            memory = (each.buffer for each in _reach([version]) if not each.element)
            if any(parts.may_overlap(each, buffer) for each in memory):
                self._store(version)

    def store_all(self) -> None:
        """Before a step of which nothing is known."""
        for version in self._live(self.now):
            self._store(version)

    def _version(self, buffer: Buffer) -> Version:
        if buffer not in self._versions:
            self._versions[buffer] = Version(next(self._serials), buffer)
        return self._versions[buffer]

    def _live(self, since: float) -> list[Version]:
        """The formulas that some op from that one on reads, the latest first."""
        self._lazy = {
            buffer: version
            for buffer, version in self._lazy.items()
            if version.element and self._last_uses.get(buffer, -1) >= self.now
        }
        wanted = (v for buffer, v in self._lazy.items() if self._last_uses[buffer] >= since)
        return sorted(wanted, key=lambda version: -version.serial)

    def _as_formula(self, view: View, element: Element) -> tuple[View, Element] | None:
        """The layout and the elements of the whole buffer after this write."""
        buffer, old = view.buffer, self._versions.get(view.buffer)
        if buffer.role != "temporary" or (old and not old.element):
            return None
        if is_whole(view):
            return view, element
        layout = old.layout if old else self.layouts.get(buffer)
        if not layout or layout.dtype != view.dtype or (piece := _piece_of(layout, view)) is None:
            return None
        cut, start, size, axes = piece
        rest = self.read(layout) if old else lambda at: nodes.number(0, view.dtype)

        def joined(at: Coordinates) -> Node:
            position, is_inside = nodes.bounded(nodes.shifted(at[cut], -1 * start), size)
            if is_inside is False:
                return rest(at)
            own = [*at[:cut], position, *at[cut + 1 :]]
            value = element([nodes.fixed(0) if each is None else own[each] for each in axes])
            return (
                value if is_inside is True or not old else nodes.where(is_inside, value, rest(at))
            )

        return layout, joined

    def _inlined(self, version: Version, offset: Node) -> Node:
        if (version, offset) not in self._visits:
            assert version.layout and version.element
            order = views.stride_order(version.layout)
            found = nodes.unraveled(offset, [version.layout.shape[n] for n in order])
            at = [found[order.index(n)] for n in range(len(order))]
            self._visits[version, offset] = version.element(at)
        return self._visits[version, offset]

    def _store(self, version: Version) -> None:
        if version.element is None:
            return
        layout, element = version.layout, version.element
        assert layout is not None
        at = nodes.axes_of(layout.shape)

        def main() -> Write:
            return Write(self._home(version), nodes.offset_of(layout, at), element(at))

        part, stored = self._part([at[n] for n in views.stride_order(layout)], main, version)
        self._launch(part, [version, *stored])

    def _home(self, version: Version) -> View:
        """One that has been written over since needs memory of its own."""
        assert version.layout is not None
        if self._versions.setdefault(version.buffer, version) is not version:
            version.buffer = current().allocate(version.layout.nbytes)
            self._versions[version.buffer] = version
        return _pointer(version.layout, version.buffer)

    def _launch(self, part: Part, stored: Iterable[Version]) -> None:
        self.launches.add_part(part)
        for version in stored:
            version.element, version.sources = None, []

    def _part(
        self, at: Coordinates, main: Callable[[], Write], own: Version | None
    ) -> tuple[Part, list[Version]]:
        """Also stores what it computes on the way, if that is wanted later."""
        axes = [atom for each in at for atom in each.operands]
        while True:
            self._visits = {}
            part, misfit = parts.arranged(axes, main(), own)
            visits, first = self._visits, misfit and misfit.version
            extra: dict[Version, Write] = {}
            for version in () if first else self._worth_keeping(visits, own):
                assert version.layout is not None
                offsets = (offset for each, offset in visits if each is version)
                whole = (each for each in offsets if parts.covers(each, axes, version.layout.numel))
                if (offset := next(whole, None)) is None:
                    first = version
                    break
                extra[version] = Write(self._home(version), offset, visits[version, offset])
            if not first:
                return replace(part, writes=(*extra.values(), *part.writes)), list(extra)
            self._store(first)

    def _worth_keeping(
        self, visits: dict[tuple[Version, Node], Node], own: Version | None
    ) -> Iterable[Version]:
        """Those of the inlined formulas that another kernel would have to compute again."""
        values = {version: value for (version, _), value in visits.items()}
        wanted = set(self._live(self.now + 1) if values else ()) - {own}
        for version in sorted(_reach(wanted, {own}), key=lambda each: -each.serial):
            if version not in wanted:
                continue
            if version in values and parts.is_costly(values[version]):
                yield version
            else:
                wanted.update(version.sources)


Owned = Callable[[Coordinates, parts.Owner], Node]


def is_whole(view: View) -> bool:
    is_dense = view.offset == 0 and views.dense_order(view) is not None
    return is_dense and view.nbytes == current().simplify(view.buffer.size_bytes)


def _with(
    scattered: tuple[Coordinates, Node, Node | bool], value: Node
) -> tuple[Coordinates, Node, Node | bool]:
    return scattered[0], value, scattered[2]


def _pointer(view: View, buffer: Buffer) -> View:
    return View(buffer, view.dtype, (views.extent(view),), (1,), view.offset)


def _reach(roots: Iterable[Version], stops: Set[Version | None] = frozenset()) -> set[Version]:
    pending = list(found := set(roots))
    while pending:
        fresh = set(pending.pop().sources) - found - stops
        found |= fresh
        pending += fresh
    return found


def _piece_of(layout: View, view: View) -> tuple[int, Value, Value, list[int | None]] | None:
    """If the view is a slice along one axis: that, its start and size, and the view's axes."""
    long = {stride: n for n, (size, stride) in enumerate(layout.dims) if size != 1}
    if any(size != 1 and stride not in long for size, stride in view.dims):
        return None
    axes = [None if size == 1 else long[stride] for size, stride in view.dims]
    sizes = dict(zip(axes, view.shape, strict=True))
    cuts = [n for n in long.values() if sizes.get(n, 1) != layout.shape[n]]
    if len(cuts) != 1 or math.prod(axes.count(n) or 1 for n in long.values()) > 1:
        return None
    cut, size = cuts[0], sizes.get(cuts[0], 1)
    start = nodes.exact_quotient(view.offset, layout.strides[cut])
    if start is None or nodes.least(layout.shape[cut] - size - start) < 0:
        return None
    return cut, start, size, axes
