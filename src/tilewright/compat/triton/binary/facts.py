"""What is asked of the back end, and what it answers."""

from dataclasses import dataclass, field

from tilewright.ir.threads import Threads


@dataclass(frozen=True)
class Request:
    ttir: str
    options: str  # Triton's, as JSON
    target: str  # a `Target`, as JSON
    assembled: bool  # go on through LLVM and ptxas, which takes several times as long
    listed: bool = False  # and then through the disassembler


@dataclass(frozen=True, kw_only=True)
class Binary:
    shared_bytes: int = 0
    tensor_memory_columns: int = 0
    warps: int = 0  # with those that warp specialisation adds
    registers: int = 0  # of one thread; known only if it was assembled
    stack_bytes: int = 0  # of one thread, in local memory; likewise
    has_spills: bool = False  # and not only arrays there
    listing: str = ""  # of its machine code, for `sass.instructions_in`; only if that was asked for
    vector_bytes: dict[str, int] = field(default_factory=dict)  # by the place of an access
    compile_s: float = field(default=0.0, compare=False)
    threads: Threads = Threads()  # noqa: RUF009 (it is frozen)
    error: str = ""  # why it does not compile
    from_ptxas: bool = False
