// Reductions, scans, maps and matrix products.
//
// The first three are followed by the instructions of their combiner, up to a `leave` whose place
// is their first parameter. The combiner runs on many lanes at once, and `leave` holds the results.
#include <numeric>

#include "launch/launch.h"
#include "vm/affine.h"
#include "vm/ops.h"

namespace tw {
namespace {

using Lists = std::vector<Value>;
using Index = std::vector<int32_t>;

Lists operand_lists(const Program& p, const Instr& in) {
  Lists lists;
  for (size_t i = 0; i < in.operands.size(); i++) lists.push_back(operand_list(p, in, i));
  return lists;
}

Lists combine_pairs(Program& p, const Instr& in, const Lists& lists, const Index& left,
                    const Index& right) {
  Lists arguments;
  for (const Index* side : {&left, &right})
    for (const Value& list : lists) arguments.push_back(take(list, side->data(), side->size()));
  return p.combine(in, arguments, left.size());
}

void leave_with(Program& p, const Instr& in, Lists lists) {
  const Instr& leave = p.code.instrs[in.params[0]];
  for (size_t i = 0; i < lists.size(); i++) {
    const int32_t reg = leave.results[i];
    p.registers[reg] = from_list(std::move(lists[i]), p.code.registers[reg].type, p.shape_of(reg));
  }
  p.next = &leave + 1;
}

// Whether a plain vector loop gives all that running the combiner would.
bool is_plain(const Program& p, const Instr& in, const Axis& axis) {
  const Value& value = p.operand(in, 0);
  const DType type = p.operand_type(in, 0);
  if (p.launch.settings.per_lane || p.launch.settings.watch_finite || value.exact) return false;
  if (!(in.flags & kTracked) || in.detail != "add") return true;
  const Range range = range_of(value, type, p.operand_shape(in, 0));
  return within({range.low * axis.length, range.high * axis.length}, limits(type));
}

bool fold_plainly(Program& p, const Instr& in, bool scan) {
  const Value& value = p.operand(in, 0);
  const Shape& shape = p.operand_shape(in, 0);
  const DType type = p.operand_type(in, 0);
  const Axis axis(shape, in.params[1], ~0u);
  if (!in.fold || !is_plain(p, in, axis) || (scan && value.taint)) return false;
  const Instr& leave = p.code.instrs[in.params[0]];
  Plane folded(p.shape(leave), lane_bytes(type));
  in.fold(folded.as(), to_lanes(value, type, shape, shape.dims).as(), axis.outer, axis.length,
          axis.inner);
  Value& out = p.emplace(leave, [&] { return from_lanes(std::move(folded), type); });
  if (value.taint) {
    const Plane all = expand(value.taint, shape, shape.dims);
    out.taint = fold_taint(all, shape, in.params[1]);
    out.taint.vary = p.shape(leave).dims;
  }
  p.next = &leave + 1;
  return true;
}

void reduce(Program& p, const Instr& in) {
  if (fold_plainly(p, in, false)) return;
  const Axis axis(p.operand_shape(in, 0), in.params[1], ~0u);
  Lists lists = operand_lists(p, in);
  // Triton's sizes are powers of two. Pairing neighbours keeps the lanes in order.
  for (int64_t rows = axis.outer * axis.length / 2; rows >= axis.outer; rows /= 2) {
    Index left(rows * axis.inner), right(rows * axis.inner);
    for (int64_t row = 0, at = 0; row < rows; row++)
      for (int64_t i = 0; i < axis.inner; i++, at++)
        right[at] = (left[at] = 2 * row * axis.inner + i) + axis.inner;
    lists = combine_pairs(p, in, lists, left, right);
  }
  leave_with(p, in, std::move(lists));
}

// Sklansky's scan: in each round, the upper half of every block takes in the end of the lower.
void scan(Program& p, const Instr& in) {
  const bool reverse = in.params[2];
  if (!reverse && fold_plainly(p, in, true)) return;
  const Shape& shape = p.operand_shape(in, 0);
  const Axis axis(shape, in.params[1], ~0u);
  auto lane = [&](int64_t outer, int64_t along) {
    return (outer * axis.length + (reverse ? axis.length - 1 - along : along)) * axis.inner;
  };
  Lists lists = operand_lists(p, in);
  for (int64_t half = 1; half < axis.length; half *= 2) {
    Index left, right, merged(shape.lanes);
    std::iota(merged.begin(), merged.end(), 0);
    for (int64_t outer = 0; outer < axis.outer; outer++)
      for (int64_t along = half; along < axis.length; along = (along + 1) | half)
        for (int64_t i = 0; i < axis.inner; i++) {
          merged[lane(outer, along) + i] = shape.lanes + left.size();
          left.push_back(lane(outer, (along & -half) - 1) + i);
          right.push_back(lane(outer, along) + i);
        }
    const Lists combined = combine_pairs(p, in, lists, left, right);
    for (size_t i = 0; i < lists.size(); i++)
      lists[i] =
          take(concat(lists[i], shape.lanes, combined[i], left.size(), p.operand_type(in, i)),
               merged.data(), shape.lanes);
  }
  leave_with(p, in, std::move(lists));
}

void map(Program& p, const Instr& in) {
  leave_with(p, in, p.combine(in, operand_lists(p, in), p.operand_shape(in, 0).lanes));
}

// For each lane of a product: the bits of its row of `a`, its column of `b`, and its addend.
template <class BitsOf>
Plane product_bits(const Program& p, const Instr& in, BitsOf bits_of) {
  const Shape& shape = p.shape(in);
  const Plane rows = fold_taint(bits_of(0), p.operand_shape(in, 0), shape.rank - 1);
  const Plane columns = fold_taint(bits_of(1), p.operand_shape(in, 1), shape.rank - 2);
  return merge_taint(merge_taint(rows, columns, shape), bits_of(2), shape);
}

// Tensor cores ignore the low bits of a tf32 operand.
Plane truncate_to_tf32(const Plane& from, int64_t count) {
  Plane out(count, 4, from.vary);
  const uint32_t* __restrict lanes = from.as<uint32_t>();
  uint32_t* __restrict to = out.as<uint32_t>();
  for (int64_t i = 0; i < count; i++) to[i] = lanes[i] & 0xffffe000;
  return out;
}

// Each `group` of products is summed from zero, and then added to the total.
void dot_in_groups(float* out, const float* a, const float* b, const float* c, int64_t m, int64_t n,
                   int64_t k, int64_t group, void* scratch) {
  std::vector<float> columns(m * group), sum(m * n), zeros(m * n);
  std::copy_n(c, m * n, out);
  for (int64_t first = 0; first < k; first += group) {
    const int64_t depth = std::min(group, k - first);
    for (int64_t row = 0; row < m; row++)
      std::copy_n(a + row * k + first, depth, &columns[row * depth]);
    lanes().dot(DType::f32)(sum.data(), columns.data(), b + first * n, zeros.data(), m, n, depth,
                            scratch);
    for (int64_t lane = 0; lane < m * n; lane++) out[lane] += sum[lane];
  }
}

void dot(Program& p, const Instr& in) {
  const Shape& shape = p.shape(in);
  const DType type = p.type(in);
  const int64_t m = shape.size[shape.rank - 2], n = shape.size[shape.rank - 1];
  const int64_t k = p.operand_shape(in, 0).size[shape.rank - 1], width = lane_bytes(type);
  Plane held[3];
  for (int i = 0; i < 3; i++) {
    const Shape& own = p.operand_shape(in, i);
    held[i] = to_lanes(p.operand(in, i), p.operand_type(in, i), own, own.dims);
    if (in.params[0] && i < 2) held[i] = truncate_to_tf32(held[i], own.lanes);
  }
  // An accumulator that ends here is overwritten, so that it takes its room in the cache once.
  if (std::ranges::count(in.dying, in.operands[2]) && !in.params[1] &&
      !p.launch.settings.watch_finite)
    p.registers[in.operands[2]].data = {};
  Plane result = held[2].is_spare() && !in.params[1] ? held[2] : Plane(shape, width);
  const Plane scratch(32 * k, width, 0);
  for (int64_t batch = 0; batch < shape.lanes / (m * n); batch++) {
    const int64_t at_a = batch * m * k, at_b = batch * k * n, at_c = batch * m * n;
    if (const int64_t group = in.params[1]) {
      dot_in_groups(result.as<float>() + at_c, held[0].as<float>() + at_a,
                    held[1].as<float>() + at_b, held[2].as<float>() + at_c, m, n, k, group,
                    scratch.as());
    } else {
      lanes().dot(lane_type(type))(result.as() + at_c * width, held[0].as() + at_a * width,
                                   held[1].as() + at_b * width, held[2].as() + at_c * width, m, n,
                                   k, scratch.as());
    }
  }
  if (in.round) in.round(result.as(), shape.lanes);
  Value out = from_lanes(std::move(result), type);
  out.taint = product_bits(p, in, [&](int i) { return p.operand(in, i).taint; });
  if (p.launch.settings.watch_finite) {
    const Plane inputs = product_bits(p, in, [&](int i) {
      return float_classes(p.operand(in, i), p.operand_type(in, i), p.operand_shape(in, i));
    });
    watch_finite(p, in, inputs, out);
  }
  p.set(in, std::move(out));
}

}  // namespace

const OpTable kCombineOps = {
    {"reduce", reduce},
    {"scan", scan},
    {"map", map},
    {"leave", [](Program& p, const Instr&) { p.status = Program::Status::finished; }},
    {"dot", dot},
};

}  // namespace tw
