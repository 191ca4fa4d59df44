#include "vm/chain.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "launch/launch.h"
#include "vm/access.h"
#include "vm/ops.h"

namespace tw {
namespace {

constexpr int kMaxChained = 16;  // as in Python's `chains`

const std::vector<int32_t> kNone;

bool among(const std::vector<int32_t>& registers, int32_t reg) {
  return std::ranges::count(registers, reg);
}

// The link for `running op other`, or if `flipped` for `other op running`.
Link::Op inline_op(const std::string& name, bool flipped) {
  if (name == "fadd") return Link::add;
  if (name == "fmul") return Link::mul;
  if (name == "fsub") return flipped ? Link::sub_from : Link::sub;
  if (name == "fdiv") return flipped ? Link::div_into : Link::div;
  return Link::call;
}

// The link that writes to the runs, if they are the same columns of every row.
std::optional<Link> link_to(const Access& access, int64_t length) {
  const std::vector<Run>& runs = access.runs;
  const int64_t rows = access.shape.lanes / length;
  if (runs.empty() || access.lane_step != 1) return {};
  const Run& first = runs[0];
  const bool is_whole = first.count == access.shape.lanes;
  const int64_t stride = runs.size() > 1 ? runs[1].address - first.address : length * access.size;
  if (!is_whole && (std::ssize(runs) != rows || first.lane + first.count > length)) return {};
  if (stride != int32_t(stride)) return {};
  for (int64_t row = 0; row < std::ssize(runs); row++)
    if (runs[row].address != first.address + row * stride || runs[row].count != first.count ||
        runs[row].lane != first.lane + row * length)
      return {};
  Link link{Link::put};
  link.encode = lanes().encode(access.type);
  link.operands[0] = {reinterpret_cast<char*>(first.address - first.lane * access.size),
                      int32_t(access.size), int32_t(stride)};
  link.low = first.lane, link.high = is_whole ? length : first.lane + first.count;
  return link;
}

}  // namespace

Chain::Chain(const Instr& header) {
  const std::span<const Instr> body(&header + 1, header.params[0]);
  for (const Instr& in : body) dying.insert(dying.end(), in.dying.begin(), in.dying.end());
  auto place = [&](int operand, int32_t reg, std::vector<Place>& otherwise) {
    const auto made = std::ranges::find(body, reg, [](const Instr& in) { return in.results[0]; });
    const Place at{int32_t(links.size() - 1), operand, reg, int32_t(made - body.begin())};
    (made == body.end() ? otherwise : among(dying, reg) ? temporaries : outputs).push_back(at);
  };
  auto add = [&](Link::Op op, int32_t reg) {
    links.push_back({op});
    place(0, reg, inputs);
  };
  int32_t running = -1;
  for (const Instr& in : body) {
    const bool is_select = in.name == "select";
    if (!among(in.operands, running)) add(Link::load, running = in.operands[is_select]);
    const int32_t first = in.operands[0], last = in.operands.back();
    const Link::Op op = inline_op(in.name, first != running);
    if (op == Link::mul && first == last) {
      links.push_back({Link::square});
    } else if (op != Link::call && first != last) {
      add(op, first == running ? last : first);
    } else if (in.name != "move" && in.name != "fcast") {
      const bool keeps = is_select && in.operands[1] == running;
      links.push_back({keeps ? Link::keep_where : Link::call, int8_t(in.operands.size())});
      links.back().kernel = in.kernel;
      for (size_t i = 0; i < in.operands.size(); i++)
        if (in.operands[i] != running) place(i, in.operands[i], inputs);
    }
    if (in.round && in.name != "move") links.emplace_back(Link{Link::round}).rounding = in.round;
    running = in.results[0];
    const bool read_later =
        std::any_of(std::min(&in + 2, &body.back() + 1), &body.back() + 1,
                    [&](auto& later) { return among(later.operands, running); });
    if (read_later || !among(dying, running)) add(Link::store, running);
  }
  const Instr& next = (&body.back())[1];
  feeds_store = next.name == "store" && !(next.flags & (kAddressOnly | kInvariant)) &&
                next.operands[2] == running && among(next.dying, running);
  links.push_back({Link::end});
}

void run_chain(Program& p, const Instr& in) {
  const Chain& chain = *in.chain;
  if (p.launch.settings.per_lane || p.launch.settings.watch_finite) return;
  const Instr& last = *(&in + in.params[0]);
  const Shape& shape = p.shape(last);
  const Dims inner = std::bit_floor(shape.dims), outer = shape.dims ^ inner;
  // The first instruction must make a whole tile, and the others repeat a row or a column at most.
  Dims first = 0;
  for (const int32_t reg : (&in + 1)->operands) first |= p.registers[reg].vary();
  if (first != shape.dims) return;
  bool one_row = true;
  for (const Chain::Place& input : chain.inputs) {
    const Value& value = p.registers[input.reg];
    const Dims vary = value.vary();
    if (value.taint || (vary & outer && ~vary & outer)) return;
    one_row &= !vary || vary == shape.dims;
  }
  if (!lanes().chain(one_row ? shape.lanes : shape.count(inner))) return;

  const Instr& store = (&last)[1];
  std::optional<Access> access;
  if (chain.feeds_store && p.launch.pass == Pass::footprints && !p.launch.cooperative &&
      p.operand_shape(store, 0).dims == shape.dims &&
      p.operand_shape(store, 0).lanes == shape.lanes) {
    access.emplace(p, store, Touch::write, false);
    one_row &= access->runs.size() < 2 || !lanes().chain(shape.count(inner));
  }
  const int64_t length = one_row ? shape.lanes : shape.count(inner);
  const std::optional<Link> put = access ? link_to(*access, length) : std::nullopt;
  const bool is_direct = put && begin_store(p, store, *access);

  std::vector<Link>& links = p.links = chain.links;
  Plane masks[kMaxChained];
  Plane* mask = masks;
  for (const Chain::Place& input : chain.inputs) {
    Value& value = p.registers[input.reg];
    const Dims vary = value.vary();
    const bool is_mask = p.code.registers[input.reg].type == DType::i1;
    if (is_mask) *mask = to_lanes(value, DType::i1, shape, vary);
    char* start = is_mask ? mask++->as() : vary ? value.data.as() : (char*)&value.base;
    const int8_t width = is_mask ? 1 : 4, step = vary & inner ? width : 0;
    const int32_t row_step = !(vary & outer) ? 0 : step ? length * width : width;
    links[input.link].operands[input.operand] = {start, step, row_step, width, !step};
    if (is_mask && !value.data && value.slope == inner) {
      const auto& box = value.box[std::countr_zero(inner)];
      links[input.link].low = box.low, links[input.link].high = box.high;
    }
  }
  alignas(64) char strips[kMaxChained][Link::kMaxStripBytes];
  for (const Chain::Place& each : chain.temporaries)
    links[each.link].operands[each.operand] = {strips[each.strip], 0, 0, 4, false};
  for (const Chain::Place& output : chain.outputs) {
    Value& value = p.registers[output.reg];
    if (is_direct && output.link + 2 == std::ssize(links)) {
      links[output.link] = *put;
      continue;
    }
    if (links[output.link].op == Link::store) {
      value = Value();
      // The last link finds every input read, so it can overwrite one, which is in the cache.
      for (const int32_t reg : output.link + 2 == std::ssize(links) ? chain.dying : kNone)
        if (Plane& old = p.registers[reg].data; !value.data && old.is_spare() &&
                                                old.vary == shape.dims && old.width == 4 &&
                                                p.shape_of(reg).lanes == shape.lanes)
          value.data = std::move(old);
      if (!value.data) value.data = Plane(shape, 4);
    }
    links[output.link].operands[output.operand] = {value.data.as(), 4, int32_t(4 * length), 4};
  }
  lanes().chain(length)(links.data(), shape.lanes / length, length,
                        p.prefetcher.take(4 * shape.lanes));
  for (const int32_t reg : chain.dying) p.registers[reg].drop_planes();
  p.next = &last + 1;
  if (!access) return;
  if (is_direct) end_store(p, store, *access);
  else store_to(p, store, *access);
  for (const int32_t reg : store.dying) p.registers[reg].drop_planes();
  p.next++;
}

}  // namespace tw
