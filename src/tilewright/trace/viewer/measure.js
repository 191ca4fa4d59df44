// What accesses come to: their lanes, their cost, and who touched what.

const INVALID_REASONS = [null, "out of bounds", "outside the view", "overflowed", "misaligned"];
const SECTOR_BYTES = 32;
const MAX_COVERAGE_ELEMENTS = 2 ** 26;

// An access with an entry for each lane. Offsets are in bytes.
class Lanes {
  constructor(access) {
    this.itemsize = access.op.itemsize;
    this.offsets = access.pointers.integers();
    this.live = access.mask.mask();
    this.invalid = access.invalid?.integers();
    this.owners = access.owners?.integers();
    this.owner = access.owner;
  }

  ownerOf(lane) {
    return this.owners ? this.owners[lane] : this.owner;
  }

  state(lane) {
    return !this.live[lane] ? State.masked : this.invalid?.[lane] ? State.invalid : State.live;
  }

  stateText(lane) {
    const reason = INVALID_REASONS[this.invalid?.[lane] ?? 0];
    return !this.live[lane] ? "masked" : reason ? `invalid: ${reason}` : "live";
  }

  // Calls `visit(owner, offset, bytes, state)` for lanes that are alike and side by side in memory.
  eachRun(visit) {
    const { offsets, itemsize, live, invalid, owners } = this;
    for (let first = 0, i = 1; i <= offsets.length; i++) {
      const follows = offsets[i] === offsets[i - 1] + itemsize && live[i] === live[first];
      if (
        follows &&
        (!invalid || invalid[i] === invalid[first]) &&
        (!owners || owners[i] === owners[first])
      )
        continue;
      visit(this.ownerOf(first), offsets[first], (i - first) * itemsize, this.state(first));
      first = i;
    }
  }

  // Those that hold a byte of the element at `offset`.
  at(tensor, offset) {
    const found = [],
      first = offset * tensor.itemsize;
    for (let lane = 0; lane < this.offsets.length; lane++) {
      const at = this.offsets[lane];
      if (
        at < first + tensor.itemsize &&
        at + this.itemsize > first &&
        this.ownerOf(lane) === tensor.number
      )
        found.push(lane);
    }
    return found;
  }
}

const ownersOf = (access) =>
  access.owners ? [...new Set(access.owners.integers())] : [access.owner];

// As `Access` in records.py has them.
function accessCost(launch, lanes) {
  const byOwner = new Map();
  let live = 0,
    useful = 0,
    sectors = 0;
  const invalid = new Map();
  lanes.offsets.forEach((offset, lane) => {
    if (!lanes.live[lane]) return;
    live++;
    const owner = lanes.ownerOf(lane),
      reason = INVALID_REASONS[lanes.invalid?.[lane] ?? 0];
    if (reason) invalid.set(reason, (invalid.get(reason) ?? 0) + 1);
    if (!byOwner.has(owner)) byOwner.set(owner, []);
    byOwner.get(owner).push(offset);
  });
  for (const [owner, offsets] of byOwner) {
    const start = launch.byNumber.get(owner)?.storage_offset_bytes ?? 0;
    let previous = null,
      counted = -Infinity;
    for (const offset of Float64Array.from(offsets).sort()) {
      if (offset === previous) continue;
      previous = offset;
      useful += lanes.itemsize;
      const last = Math.floor((start + offset + lanes.itemsize - 1) / SECTOR_BYTES);
      sectors += last - Math.max(counted, Math.floor((start + offset) / SECTOR_BYTES) - 1);
      counted = last;
    }
  }
  const efficiency = sectors ? Math.min(useful / sectors / SECTOR_BYTES, 1) : null;
  return { live, invalid, sectors, efficiency, bytes: live * lanes.itemsize };
}

// Adds the cells of `tensor` under the lanes. `restate` may change a state, or drop it with 0.
// Returns how many elements could not be drawn.
function addLanes(runs, tensor, lanes, restate = (state) => state) {
  let missed = 0;
  lanes.eachRun((owner, offset, bytes, state) => {
    if (owner !== tensor.number || !(state = restate(state))) return;
    const first = Math.floor(offset / tensor.itemsize);
    const length = Math.ceil((offset + bytes) / tensor.itemsize) - first;
    missed += tensor.layout.addOffsets(runs, first, length, state);
  });
  return missed;
}

// By the number of each view of the same storage, what its byte offsets need to be those of `tensor`.
function shiftsTo(launch, tensor) {
  const views = launch.tensors.filter((view) => view.storage === tensor.storage);
  return new Map(
    views.map((v) => [v.number, v.storage_offset_bytes - tensor.storage_offset_bytes]),
  );
}

const COVERAGE = [
  [State.once, "written once"],
  [State.atomic, "updated atomically"],
  [State.never, "never written"],
  [State.cell, "unknown"],
  [State.invalid, "written twice or more"],
];

// How often the whole launch stored to each element. Null if nothing writes to the tensor.
function coverage(launch, tensor) {
  const { layout, itemsize } = tensor,
    shifts = shiftsTo(launch, tensor);
  const extent = layout.sizes.reduce((sum, size, k) => sum + (size - 1) * layout.steps[k], 1);
  const fits = Math.max(extent, layout.count) <= MAX_COVERAGE_ELEMENTS;
  let counts = null,
    isOutput = false; // each count has a flag for atomics as its top bit
  for (const log of launch.logs)
    launch.walk(log, (op, step, access) => {
      if (!access || op.kind === "load" || !(access.owners || shifts.has(access.owner))) return;
      isOutput ||= ownersOf(access).includes(tensor.number);
      if (!fits) return;
      counts ??= new Uint8Array(extent);
      new Lanes(access).eachRun((owner, offset, bytes, state) => {
        if (state === State.masked || !shifts.has(owner)) return;
        const begin = (offset + shifts.get(owner)) / itemsize;
        const end = Math.min(Math.ceil(begin + bytes / itemsize), extent);
        for (let i = Math.max(Math.ceil(begin), 0); i < end; i++)
          if (op.kind === "atomic") counts[i] |= 128;
          else if ((counts[i] & 127) < 127) counts[i]++;
      });
    });
  if (!isOutput) return null;
  if (!fits) return { tooLarge: true };
  const unwritten = launch.hasAllWrites ? State.never : State.cell;
  const stateOf = (n) =>
    (n & 127) > 1 ? State.invalid : n & 128 ? State.atomic : n ? State.once : unwritten;
  const runs = new Runs(),
    totals = STATES.map(() => 0);
  let first = 0,
    current = 0;
  const close = (end) => {
    layout.addInOrder(runs, first, end - first, current);
    totals[current] += end - first;
  };
  layout.eachElement((place, offset) => {
    const state = stateOf(counts[offset]);
    if (state === current) return;
    close(place);
    [first, current] = [place, state];
  });
  close(layout.count);
  return { runs, totals, counts };
}

// For each program and op whose live lanes reach an element: its first step, and how many there are.
function touchesOf(launch, tensor, offset) {
  const shifts = shiftsTo(launch, tensor),
    found = [];
  const begin = offset * tensor.itemsize,
    end = begin + tensor.itemsize;
  for (const log of launch.logs) {
    const byOp = new Map();
    launch.walk(log, (op, step, access) => {
      if (!access) return;
      if (!access.owners) {
        const [low, high] = access.pointers.bounds(),
          shift = shifts.get(access.owner);
        if (shift === undefined || low + shift >= end || high + shift + op.itemsize <= begin)
          return;
      }
      let hit = false;
      new Lanes(access).eachRun((owner, at, bytes, state) => {
        at += shifts.get(owner);
        hit ||= state !== State.masked && at < end && at + bytes > begin;
      });
      if (hit && !byOp.has(op)) byOp.set(op, { log, op, step, times: 0 });
      if (hit) byOp.get(op).times++;
    });
    found.push(...byOp.values());
  }
  return found;
}
