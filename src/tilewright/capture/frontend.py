"""Triton's front end: from a kernel's source to its TTIR, before any pass."""

import ast
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from triton._C.libtriton import ir
from triton.compiler import ASTSource, CompilationError
from triton.runtime.jit import JITCallable

from tilewright.capture.patching import environment, replaced
from tilewright.capture.source_key import reachable, triton_identity
from tilewright.errors import SetupError

_one_at_a_time = threading.RLock()  # a compile changes the environment while it runs


def build_module(source: Any, backend: Any, options: Any) -> Any:
    """The MLIR module of an `ASTSource` or an `IRSource`. It is a fresh one on each call."""
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    if not isinstance(source, ASTSource):
        module = ir.parse_mlir_module(source.path, context)
        module.context = context
        return module
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    try:
        with _one_at_a_time, environment("TRITON_DISABLE_LINE_INFO", None), _exact_places(source):
            return source.make_ir(backend.target, options, *helpers, context)
    except CompilationError as error:
        _point_at_source(error, source)
        raise error.with_traceback(None) from error.__cause__


def generic_text(module: Any) -> str:
    """The module in MLIR's generic form. This spoils the module for any further use."""
    return _print_generic(module, module.context)


@functools.cache
def verify_generic_form() -> None:
    """Fails at start-up, and not in the middle of a script, if `generic_text` cannot work."""
    context = ir.context()
    ir.load_dialects(context)
    _print_generic(ir.builder(context).create_module(), context)
    triton_identity()


def _print_generic(module: Any, context: Any) -> str:
    # The bindings cannot ask for the generic form, but MLIR falls back on it for an invalid
    # module, and an attribute without a dialect makes a module invalid.
    module.set_attr("generic", ir.builder(context).get_int32_attr(1))
    text = str(module)
    if '"builtin.module"' not in text:
        raise SetupError(
            "this build of Triton does not print MLIR's generic form, which tilewright reads: "
            "install a release of Triton from PyPI"
        )
    return text


@contextlib.contextmanager
def _exact_places(source: ASTSource) -> Iterator[None]:
    """Places each op at the start of its expression, with a column that counts from 1.

    Newer Tritons do so themselves. Older ones place a call at its last argument, which may be
    on another line, and leave the function's indentation out of the column.
    """
    if hasattr(source.fn, "def_file_col_number"):
        yield
        return
    from triton.compiler.code_generator import CodeGenerator

    visit = CodeGenerator.visit

    def visit_and_return_to_parent(generator: Any, node: ast.AST | None) -> Any:
        if not hasattr(node, "col_offset"):  # Triton makes up some nodes, which have no place
            return visit(generator, node)
        parents = vars(generator).setdefault("_tilewright_parents", [])
        parents.append(node)
        result = visit(generator, node)
        parents.pop()
        if parents:
            first = generator.jit_fn.raw_src[0]
            column = len(first) - len(first.lstrip()) + parents[-1].col_offset + 1
            line = generator.begin_line + parents[-1].lineno
            generator.builder.set_loc(generator.file_name, line, column)
        return result

    with replaced(CodeGenerator, "visit", visit_and_return_to_parent):
        yield


def _point_at_source(error: BaseException, source: ASTSource) -> None:
    """Triton gives a line within the function's text. Adds the file, and drops its own frames."""
    functions = {value.src: value for value in reachable(source) if isinstance(value, JITCallable)}
    link: BaseException | None = error
    while link is not None:
        link.__traceback__ = None
        function = functions.get(link.src) if isinstance(link, CompilationError) else None
        if function is not None and hasattr(node := vars(link)["node"], "lineno"):
            # `src` is `raw_src` without the decorators.
            decorators = next(
                (n for n, text in enumerate(function.raw_src) if text.lstrip().startswith("def ")),
                0,
            )
            line = function.starting_line_number + decorators + node.lineno - 1
            link.add_note(f"  --> {function.fn.__code__.co_filename}:{line} in {function.__name__}")
        link = link.__cause__
