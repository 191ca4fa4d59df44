"""Answers every torch function that the captured code calls."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tilewright.capture.symbolic import ops, views
from tilewright.capture.symbolic.callbacks import record_callback
from tilewright.capture.symbolic.numbers import Number
from tilewright.capture.symbolic.program import Launch, View, walk
from tilewright.capture.symbolic.recorder import current, refuse
from tilewright.capture.symbolic.tensor import rebind, traced, view_of
from tilewright.capture.symbolic.views import NoRule
from tilewright.errors import UnsupportedError

_METHODS = {**views.RULES, **ops.METHODS}
_IN_PLACE_VIEWS = {"t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_", "detach_"}
_FACTORY_PREFIXES = ("rand", "normal", "eye", "linspace", "logspace", "tri", "arange", "full")


class Recording(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
        elif name == "__set__":
            if function.__self__.__name__ == "requires_grad":
                return None
            refuse(f"`{function.__self__.__name__}` of a tensor is set, which cannot be exported")
        is_op = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        with contextlib.suppress(NoRule), _undone_on(NoRule):
            if is_op:
                return self._inline(function, args, kwargs)
            return _natively(name, args, kwargs)
        given = tree_leaves((args, kwargs))
        if is_op or name.startswith(_FACTORY_PREFIXES) or _involves_tensors(given, kwargs):
            return record_callback(function, args, kwargs)
        return function(*args, **kwargs)

    def _inline(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs the body of a custom op, if that launches Triton kernels."""
        name = op._name if isinstance(op, torch._ops.OpOverload) else op._qualified_op_name
        definition = torch._library.custom_ops.OPDEFS.get(name)
        if definition is None:
            raise NoRule
        recorder = current()
        steps, refusals = len(recorder.steps), len(recorder.refusals)
        body = definition._backend_fns.get("cuda") or definition._backend_fns.get(None)
        # Torch wraps the body to hide it from Dynamo, which would only cost that import.
        body = inspect.unwrap(body or definition._init_fn)

        def has_launched() -> bool:
            return any(isinstance(step, Launch) for step in walk(recorder.steps[steps:]))

        try:
            with self:
                result = body(*args, **kwargs)
        except UnsupportedError:
            if has_launched() or definition._abstract_fn is None or name.startswith("tilewright::"):
                raise
            del recorder.refusals[refusals:]
            raise NoRule from None
        return result


@contextlib.contextmanager
def _undone_on(error: type[Exception]) -> Iterator[None]:
    steps = current().steps
    count = len(steps)
    try:
        yield
    except error:
        del steps[count:]
        raise


def _involves_tensors(given: list[Any], kwargs: Any) -> bool:
    return "device" in kwargs or any(isinstance(each, torch.Tensor | Number) for each in given)


def _natively(name: str, args: Any, kwargs: Any) -> Any:
    if name in ops.FACTORIES:
        result = _call(ops.FACTORIES[name], args, kwargs)
        return traced(result)
    if not args or not isinstance(args[0], torch.Tensor):
        raise NoRule
    tensor, rest = args[0], args[1:]
    if name in ops.QUERIES:
        return _call(ops.QUERIES[name], (view_of(tensor), *rest), kwargs)
    if name == "__hash__":
        return id(tensor)
    if name in _IN_PLACE_VIEWS:
        view = view_of(tensor)
        if (changed := _call(_METHODS[name[:-1]], (view, *rest), kwargs)) != view:
            rebind(tensor, changed)
        return tensor
    if name not in _METHODS:
        raise NoRule
    view = view_of(tensor)
    result = _call(_METHODS[name], (view, *rest), kwargs)
    if isinstance(result, View):
        return tensor if result is view and name in ops.METHODS else traced(result)
    return result and tuple(map(traced, result))


def _call(rule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Torch has accepted the arguments, so those that a rule does not take are a rarer form."""
    try:
        return rule(*args, **kwargs)
    except TypeError as error:
        if "argument" in str(error):
            raise NoRule from None
        raise
