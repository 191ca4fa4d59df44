"""Reports the native calls and the torch ops, on any thread, that might observe deferred work.

Native code reaches the GPU without passing through Python or a dispatch mode, and a name that is
patched misses whoever imported it earlier. So a thunk takes the place of the C pointer inside each
native function that is not known to be independent. It stays there, and does nothing unless work
is deferred. Ops are seen through torch's `RecordFunction`, which no guard or thread leaves out.
"""

import _imp
import bisect
import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p, py_object
from types import (
    BuiltinFunctionType,
    FrameType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from tilewright.compat.fast import independence
from tilewright.compat.torch.dynamo import never_traced
from tilewright.support.errors import UnsupportedError
from tilewright.support.garbage import all_objects
from tilewright.support.native import MemoryMap, load_built, memory_maps

_WORD = ctypes.sizeof(c_void_p)
# Indices of words in CPython's objects, after their header.
_HEADER = object.__basicsize__ // _WORD
_TYPE_DEALLOC, _TYPE_CALL, _TYPE_FLAGS, _TYPE_DESCR_GET = (_HEADER + at for at in (4, 14, 19, 32))
_WRAPPED = _HEADER + 4  # of a slot's wrapper
_BUILTIN_METHOD, _BUILTIN_CALL = _HEADER, _HEADER + 4
_DESCRIPTOR_METHOD, _DESCRIPTOR_CALL = _HEADER + 3, _HEADER + 4
_METHOD_CODE, _METHOD_FLAGS, _METHOD_WORDS = 1, 2, 4  # in a `PyMethodDef`
_HAVE_VECTORCALL = 1 << 11
# No flag of CPython's. A method with it also fails the guards of the instructions that would call
# its code directly.
_MARK = 1 << 20

_BeforeCall = CFUNCTYPE(None, py_object, ctypes.POINTER(py_object), c_size_t)
_BeforeOp = CFUNCTYPE(None, c_char_p)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("deferring_thread", ctypes.c_ulong),
        ("in_queue", c_void_p),
        ("before_call", _BeforeCall),
        ("before_op", _BeforeOp),
        *((name, c_void_p) for name in ("name_of_op", "reaches_dispatch_mode")),
        *((name, c_void_p) for name in ("call_builtin", "bind_method")),
        *((name, c_size_t) for name in ("method_at", "builtin_call_at", "flags_at", "mark")),
        *((name, py_object) for name in ("take_call", "declined")),
    )


_SIGNATURES = {
    "tw_configure": (None, c_void_p),
    "tw_interpose": (c_bool, c_void_p),
    "tw_offer_calls": (None, c_void_p),
    "tw_observe_ops": (c_uint64, c_void_p),
    "tw_libraries_loaded": (c_uint64,),
}

_settings = _Settings()
_is_observing = False
_libraries_loaded, _scanned = 0, frozenset[str]()


@functools.cache
def _library() -> ctypes.PyDLL:
    return load_built(ctypes.PyDLL, "compat/fast/libinterposition.so", _SIGNATURES)


def deferring_thread() -> int:
    return _settings.deferring_thread


def set_deferring_thread(ident: int, in_queue: c_bool) -> None:
    """Nothing is reported while `ident` is 0, nor are that thread's calls while its flag is set."""
    _settings.in_queue, _settings.deferring_thread = ctypes.addressof(in_queue), ident


Report = Callable[[str, torch.Tensor | None], None]


@contextlib.contextmanager
def observing(report: Report) -> Iterator[None]:
    """`report` is given the cause, and a tensor if only that one is exposed. It must not raise."""
    global _is_observing
    add_callback, remove_callback = _connect(report)
    handle, _is_observing = _library().tw_observe_ops(add_callback), True
    try:
        yield
    finally:
        _is_observing = False
        remove_callback(c_uint64(handle))


@functools.cache
def _connect(report: Report) -> tuple[c_void_p, Callable[[c_uint64], object]]:
    """Gives torch's functions that add and remove a callback for the ops of all threads."""

    def report_from(frame: FrameType | None, name: str, tensor: torch.Tensor | None) -> None:
        is_here = deferring_thread() == threading.get_ident()
        if is_here or not independence.is_part_of_a_launch(frame):
            report(f"`{name}`", tensor)

    @never_traced
    def before_call(function: Any, arguments: Any, count: int) -> None:
        frame, owner = sys._getframe().f_back, None
        if function is _imp.create_dynamic and not independence.may_reach_gpu(arguments[0].origin):
            return  # such as the launcher that Triton 3.6 builds for each signature
        if _is_builtin(function):
            owner = function.__self__
        elif type(function) is MethodDescriptorType and count & sys.maxsize:
            owner = arguments[0]
        tensor = owner if isinstance(owner, torch.Tensor) else None
        name = getattr(function, "__name__", type(function).__name__)
        if not independence.is_independent_call(name, frame, of_tensor=tensor is not None):
            report_from(frame, name, tensor)

    @never_traced
    def before_op(name: bytes) -> None:
        if not independence.is_independent_op(op := name.decode()):
            report_from(sys._getframe().f_back, op, None)

    # They are found through the libraries that this one depends on.
    symbols, settings = ctypes.PyDLL(torch._C.__file__), _settings

    def address(name: str) -> c_void_p:
        return ctypes.cast(symbols[name], c_void_p)

    _require_known_layout()
    settings.before_call, settings.before_op = _BeforeCall(before_call), _BeforeOp(before_op)
    settings.name_of_op = address("_ZNK2at14RecordFunction4nameEv")
    settings.reaches_dispatch_mode = address("_ZN3c104impl21dispatch_mode_enabledEv")
    settings.method_at, settings.builtin_call_at = _DESCRIPTOR_METHOD, _BUILTIN_CALL
    settings.flags_at, settings.mark = _METHOD_FLAGS, _MARK
    settings.call_builtin = _word(id(BuiltinFunctionType), _TYPE_CALL).value
    ctypes.pythonapi.Py_IncRef(py_object(settings))  # thunks read it until the process ends
    _library().tw_configure(ctypes.addressof(settings))
    binder = _word(id(MethodDescriptorType), _TYPE_DESCR_GET)
    settings.bind_method = binder.value
    binder.value = ctypes.cast(_library().tw_bind_method, c_void_p).value or 0
    add = address("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")
    return add, symbols["_ZN2at14removeCallbackEm"]


def offer_calls(functions: Iterable[Any], take: Callable[..., Any]) -> None:
    """While a thread has deferred work, `take(function, args, kwargs)` stands in for its calls.

    It gets no `kwargs` if there are none, and gives `NotImplemented` to have the call made.
    """
    _settings.take_call, _settings.declined = take, NotImplemented
    for function in functions:
        _library().tw_offer_calls(id(function) + _BUILTIN_CALL * _WORD)


def _require_known_layout() -> None:
    get_slot = ctypes.PYFUNCTYPE(c_size_t, py_object, c_int)(("PyType_GetSlot", ctypes.pythonapi))
    kind, call_slot, descr_get_slot = MethodDescriptorType, 50, 54
    found = [_word(id(kind), at).value for at in (_TYPE_CALL, _TYPE_DESCR_GET, _TYPE_FLAGS)]
    found += _word(id(vars(kind)["__call__"]), _WRAPPED).value, _method_of("".join).value
    call = get_slot(kind, call_slot)
    expected = [call, get_slot(kind, descr_get_slot), kind.__flags__, call]
    if found != [*expected, _method_of(str.join).value]:
        raise UnsupportedError(f"`tw.fuse` does not support this build of Python: {sys.version}")


def cover_new_libraries() -> None:
    """Interposes the functions that have been loaded since the last call, if anyone observes."""
    global _libraries_loaded, _scanned
    if _is_observing and (loaded := _library().tw_libraries_loaded()) != _libraries_loaded:
        mappings = memory_maps()
        code = {each.path for each in mappings if "x" in each.permissions}
        libraries = frozenset(filter(independence.may_reach_gpu, code))
        # One with a version after its name is no extension, but may have come with one.
        if any(".so." not in path for path in libraries - _scanned):
            _interpose(libraries, mappings)
        _libraries_loaded, _scanned = loaded, libraries


def _interpose(libraries: frozenset[str], mappings: list[MemoryMap]) -> None:
    begins = [each.begin for each in mappings]

    def mapping_of(address: int) -> MemoryMap:
        return mappings[bisect.bisect(begins, address) - 1]

    kinds = _subclasses(object)
    for function in _native_functions(kinds):
        method = _method_of(function).value
        library = mapping_of(_word(method, _METHOD_CODE).value).path
        # Loading an extension counts too, since its functions are not interposed yet.
        if function is _imp.create_dynamic or (
            library in libraries and not independence.is_independent_function(function, library)
        ):
            _interpose_function(function, is_writable="w" in mapping_of(method).permissions)
    for kind in kinds:  # whose instances are functions: those of ctypes, Cython and nanobind
        call, dealloc = (_word(id(kind), at).value for at in (_TYPE_CALL, _TYPE_DEALLOC))
        is_foreign = not libraries.isdisjoint(mapping_of(at).path for at in (call, dealloc))
        is_function = call and type not in kind.__mro__
        if is_function and (is_foreign or ctypes._CFuncPtr in kind.__mro__):  # type: ignore[attr-defined]
            _interpose_type(kind)


def _subclasses(root: type) -> list[type]:
    found, seen = [root], set[int]()
    for kind in found:
        direct: list[type] = type.__subclasses__(kind)
        new = [each for each in direct if id(each) not in seen]
        seen.update(map(id, new))
        found += new
    return found


def _native_functions(kinds: list[type]) -> Iterable[Any]:
    objects = all_objects()
    if gc.get_freeze_count():  # that leaves out those that are frozen
        modules = _of_kinds(list(sys.modules.values()), [ModuleType])
        members = gc.get_referents(*map(vars, modules), *gc.get_referents(*map(vars, kinds)))
        wrappers = [kind for kind in kinds if kind.__name__ in ("staticmethod", "instancemethod")]
        objects += members + gc.get_referents(*_of_kinds(members, wrappers))
    return _of_kinds(objects, [MethodDescriptorType, *_subclasses(BuiltinFunctionType)])


def _of_kinds(objects: list[Any], kinds: list[type]) -> Iterable[Any]:
    """Each of them once, with no call of anyone's `__hash__` or `__class__`."""
    is_wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, objects)))
    return {id(each): each for each in itertools.compress(objects, is_wanted)}.values()


def _interpose_function(function: Any, *, is_writable: bool) -> None:
    method = _method_of(function)
    if not is_writable:
        allocate = ctypes.PYFUNCTYPE(c_size_t, c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
        size = _METHOD_WORDS * _WORD
        method.value = ctypes.memmove(allocate(size), method.value, size)
    c_int.from_address(method.value + _METHOD_FLAGS * _WORD).value |= _MARK
    _interpose_slot(function, _BUILTIN_CALL if _is_builtin(function) else _DESCRIPTOR_CALL)


def _interpose_type(kind: type) -> None:
    _interpose_slot(kind, _TYPE_CALL)
    _word(id(kind), _TYPE_FLAGS).value &= ~_HAVE_VECTORCALL
    if type(wrapper := vars(kind).get("__call__")) is WrapperDescriptorType:
        _interpose_slot(wrapper, _WRAPPED)  # a later subclass takes its slot from here


def _interpose_slot(holder: object, at: int) -> None:
    if not _library().tw_interpose(id(holder) + at * _WORD):
        raise UnsupportedError("`tw.fuse` cannot follow so many kinds of native function")


def _is_builtin(function: object) -> bool:
    return issubclass(type(function), BuiltinFunctionType)


def _method_of(function: object) -> c_size_t:
    """The word that points to its `PyMethodDef`."""
    return _word(id(function), _BUILTIN_METHOD if _is_builtin(function) else _DESCRIPTOR_METHOD)


def _word(address: int, at: int) -> c_size_t:
    return c_size_t.from_address(address + at * _WORD)
