"""The kernels that write records into a ring.

Every word of a record holds 32 bits of it, under a tag that is never zero. So the host can tell
by itself which words have arrived, and the GPU needs no fence. A record is a header and then the
low and the high half of each value. The header is negative, and holds the scope of the replay.
"""

# Triton gives an annotation on a kernel's parameter a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# The words of a ring's state, which is on the device.
CLAIMED, HEAD, KNOWN_TAIL, DROPPED = (tl.constexpr(place) for place in range(4))
# A launch adds up its counts in this many words. The last counts the programs that have finished.
SCRATCH_WORDS = tl.constexpr(64)
_BLOCK = tl.constexpr(128)


@triton.jit
def _reserve(ring, state, capacity, words):
    """Where a record starts, or -1 if there is no room. `ring[capacity]` is the reader's place."""
    end = tl.atomic_add(state + CLAIMED, words, sem="relaxed") + words
    # Atomics give every thread the same answer, as loads of a changing word would not.
    tail = tl.atomic_max(state + KNOWN_TAIL, 0, sem="relaxed")
    if end - tail > capacity:  # only now is it worth a trip to the host
        tl.atomic_max(state + KNOWN_TAIL, tl.load(ring + capacity, volatile=True), sem="relaxed")
        tail = tl.atomic_max(state + KNOWN_TAIL, 0, sem="relaxed")
    # The head moves only for a record that fits, so a dropped one leaves no gap.
    if end - tail > capacity:
        tl.atomic_add(state + CLAIMED, -words, sem="relaxed")
        tl.atomic_add(state + DROPPED, 1, sem="relaxed")
        start = tl.full((), -1, tl.int64)
    else:
        start = tl.atomic_add(state + HEAD, words, sem="relaxed")
    return start


@triton.jit
def _begin(ring, state, context, capacity, tag, length):
    start = _reserve(ring, state, capacity, 1 + 2 * length.to(tl.int64))
    header = (-tag.to(tl.int64) << 32) | tl.load(context)
    tl.store(ring + tl.maximum(start, 0) % capacity, header, mask=start >= 0)
    return start


@triton.jit
def _write(ring, capacity, start, tag, places, bits, live):
    at, label = tl.maximum(start, 0) + 1 + 2 * places, tag.to(tl.int64) << 32
    live &= start >= 0
    tl.store(ring + at % capacity, label | (bits & 0xFFFFFFFF), mask=live)
    tl.store(ring + (at + 1) % capacity, label | ((bits >> 32) & 0xFFFFFFFF), mask=live)


@triton.jit(do_not_specialize=["values", "context", "capacity", "tag", "length", "stride"])
def tilewright_push(
    values, ring, state, context, capacity, tag, length, stride, FLOAT: tl.constexpr
):
    """Records a vector, as doubles or as 64-bit integers."""
    start = _begin(ring, state, context, capacity, tag, length)
    for first in range(0, length, _BLOCK):
        places = first + tl.arange(0, _BLOCK).to(tl.int64)
        numbers = tl.load(values + places * stride, mask=places < length, other=0)
        bits = numbers.to(tl.float64 if FLOAT else tl.int64).to(tl.int64, bitcast=True)
        _write(ring, capacity, start, tag, places, bits, places < length)


@triton.jit(do_not_specialize=["totals", "context", "capacity", "tag", "length"])
def tilewright_commit(totals, ring, state, context, capacity, tag, length):
    """Ends a counting kernel. Its last program records the totals, and leaves zeros behind."""
    finished = tl.atomic_add(totals + SCRATCH_WORDS - 1, 1, sem="acq_rel")
    if finished == tl.num_programs(0) - 1:
        places = tl.arange(0, SCRATCH_WORDS)
        bits = tl.atomic_xchg(totals + places, tl.zeros_like(places).to(tl.int64), sem="relaxed")
        start = _begin(ring, state, context, capacity, tag, length)
        _write(ring, capacity, start, tag, places, bits, places < length)
