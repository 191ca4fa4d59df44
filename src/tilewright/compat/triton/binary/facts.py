"""What is asked of the back end, and what it answers."""

from dataclasses import dataclass, field

from tilewright.ir.threads import Threads


@dataclass(frozen=True)
class Request:
    ttir: str
    options: str  # Triton's, as JSON
    target: str  # a `Target`, as JSON
    assembled: bool  # go on through LLVM and ptxas, which takes several times as long


@dataclass(frozen=True, kw_only=True)
class Binary:
    shared_bytes: int = 0
    tensor_memory_columns: int = 0
    warps: int = 0  # with those that warp specialisation adds
    registers: int = 0  # of one thread; known only if it was assembled
    stack_bytes: int = 0  # of one thread, in local memory; likewise
    spilled_bytes: int = 0  # that a thread's instructions store there and load again, each once
    spilled_in_loops_bytes: int = 0  # the part of that which is inside a loop
    loads_in_flight: float = 0  # of a thread at a time, in the loop that has the most
    vector_bytes: dict[str, int] = field(default_factory=dict)  # by the place of an access
    compile_s: float = field(default=0.0, compare=False)
    threads: Threads = Threads()  # noqa: RUF009 (it is frozen)
    error: str = ""  # why it does not compile
    from_ptxas: bool = False
