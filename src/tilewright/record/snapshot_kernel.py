"""The kernel that copies a launch's tensors to the host, just before the launch.

Each program copies one chunk, and writes a header: the launch's stamp, how often this program has
run, and the chunk's checksum. So the host can tell by itself what is whole, and no fence is needed.
"""

# Triton gives an annotation on a kernel's parameter a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

CHUNK_BYTES = tl.constexpr(2048)
HEADER_WORDS = tl.constexpr(4)
SOURCES = 4  # in one launch
# The checksum weighs each byte by a number that is scrambled from its place with these.
SCRAMBLE = tl.constexpr(0x2545F4914F6CDD1D)
SHIFT = tl.constexpr(29)

_VARYING = ["first", "chunks", "counter", "stamp", *(f"{x}{n}" for x in "pn" for n in range(4))]


@triton.jit
def _step(source, left, chunk, next_source, next_bytes):
    """Moves on to the next source if this one ends before the chunk."""
    own_chunks = (left + (CHUNK_BYTES - 1)) // CHUNK_BYTES
    if chunk >= own_chunks:
        source, left, chunk = next_source, next_bytes, chunk - own_chunks
    return source, left, chunk


@triton.jit(do_not_specialize=_VARYING)
def tilewright_snapshot(
    data, headers, state, chunks, first, counter, stamp, p0, n0, p1, n1, p2, n2, p3, n3
):
    """`data` and `headers` are on the host. `state` is on the device, in two parts.

    The first has the checksum of what each of the `chunks` holds. The second counts the runs of
    the programs in graphs, from `counter` on. That is negative for a launch outside any.
    """
    program = tl.program_id(0)
    source, left, chunk = _step(p0, n0, program, p1, n1)
    source, left, chunk = _step(source, left, chunk, p2, n2)
    source, left, chunk = _step(source, left, chunk, p3, n3)
    size = tl.minimum(left - chunk * CHUNK_BYTES, CHUNK_BYTES)
    places = tl.arange(0, CHUNK_BYTES)
    slot = ((first + program) % chunks).to(tl.int64)
    count = state + chunks + counter + program
    # The launch behind waits for this kernel, so all its reads share one trip to memory.
    content = tl.load(source + chunk * CHUNK_BYTES + places, mask=places < size, other=0)
    held, runs = tl.load(state + slot), tl.load(count, mask=counter >= 0, other=-1) + 1

    weights = (places + 1).to(tl.int64) * SCRAMBLE
    weights = ((weights ^ (weights >> SHIFT)) * SCRAMBLE) | 1
    checksum = tl.sum(content.to(tl.int64) * weights) + size
    tl.debug_barrier()  # every thread has read the two words
    tl.store(count, runs, mask=counter >= 0)
    if held != checksum:  # a replay seldom has much that is new to send
        tl.store(state + slot, checksum)
        whole_vectors = (size + 15) // 16 * 16
        tl.store(data + slot * CHUNK_BYTES + places, content, mask=places < whole_vectors)
    words = tl.arange(0, HEADER_WORDS)
    header = tl.where(words == 0, stamp, tl.where(words == 1, runs, checksum))
    tl.store(headers + slot * HEADER_WORDS + words, header)
