// Runs a chain of float32 operations a strip at a time, with the running value in registers.
#pragma once
#include "lanes/copy.h"
#include "lanes/products.h"

namespace tw {
namespace {

template <int vectors>
struct Strip {
  using Vector = Vectors<float, kVectorBytes>::Vector;
  static constexpr int kLanes = vectors * kVectorBytes / 4;

  // `value = combine(value, operand)`. Every index is a constant, or `value` would be in memory.
  template <class Combine>
  [[gnu::always_inline]] static void with(Vector (&value)[vectors], const char* operand,
                                          bool uniform, Combine combine) {
    if (uniform) {
      const Vector spread = *reinterpret_cast<const float*>(operand) - Vector{};
#pragma GCC unroll 8
      for (int i = 0; i < vectors; i++) value[i] = combine(value[i], spread);
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < vectors; i++)
        value[i] = combine(value[i], reinterpret_cast<const Vector*>(operand)[i]);
    }
  }

  static bool all_true(const char* mask, bool uniform) {
    uint64_t all = 0x0101010101010101, word;
    for (int at = 0; at < kLanes && !uniform; at += 8)
      all &= *(uint64_t*)__builtin_memcpy(&word, mask + at, 8);
    return uniform ? *mask : all == 0x0101010101010101;
  }

  // The link's own loop, on a strip that is in memory.
  [[gnu::noinline]] static void call(const Link& link, int64_t column, const char* value,
                                     char* result) {
    alignas(64) char repeated[Link::kOperands][4 * kLanes];
    const void* inputs[Link::kOperands];
    for (int i = 0; i < link.arity; i++) {
      const Link::Lanes& operand = link.operands[i];
      inputs[i] = operand.row ? operand.row + column * operand.step : value;
      if (!operand.row || !operand.uniform) continue;
      (operand.width == 1 ? copy<1> : copy<4>)(repeated[i], 1, inputs[i], 0, kLanes);
      inputs[i] = repeated[i];
    }
    link.kernel(result, inputs, kLanes);
  }

  [[gnu::noinline]] static void put_part(const Link& link, int64_t column, const char* value) {
    const int64_t first = column > link.low ? column : link.low;
    const int64_t count = (column + kLanes < link.high ? column + kLanes : link.high) - first;
    if (count <= 0) return;
    char* to = link.operands[0].row + first * link.operands[0].step;
    if (link.encode) link.encode(to, value + 4 * (first - column), count);
    else copy<4>(to, 1, value + 4 * (first - column), 1, count);
  }

  static void run(Link* links, int64_t rows, int64_t length, const char* ahead) {
    constexpr auto kSecond = [](Vector, Vector b) { return b; };
    alignas(64) char spilled[2][4 * kLanes];
    Vector value[vectors] = {};
    auto store = [&](char* to) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int i = 0; i < vectors; i++) reinterpret_cast<Vector*>(to)[i] = value[i];
    };
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t column = 0; column < length; column += kLanes) {
        for (int line = 0; ahead && line < kLanes / 16; line++, ahead += 64)
          __builtin_prefetch(ahead, 0, 2);
        for (const Link* link = links; link->op != Link::end; link++) {
          char* const x = link->operands[0].row + column * link->operands[0].step;
          const bool uniform = link->operands[0].uniform;
          switch (link->op) {
            case Link::load: with(value, x, uniform, kSecond); break;
            case Link::store: store(x); break;
            case Link::put:
              if (!link->encode && column >= link->low && column + kLanes <= link->high) {
                store(x);
              } else {
                store(spilled[0]);
                put_part(*link, column, spilled[0]);
              }
              break;
            case Link::add: with(value, x, uniform, kSum); break;
            case Link::sub: with(value, x, uniform, [](auto a, auto b) { return a - b; }); break;
            case Link::sub_from:
              with(value, x, uniform, [](auto a, auto b) { return b - a; });
              break;
            case Link::mul: with(value, x, uniform, [](auto a, auto b) { return a * b; }); break;
            case Link::square: with(value, x, false, [](auto a, auto) { return a * a; }); break;
            case Link::div: with(value, x, uniform, [](auto a, auto b) { return a / b; }); break;
            case Link::div_into:
              with(value, x, uniform, [](auto a, auto b) { return b / a; });
              break;
            case Link::keep_where:
              if ((column >= link->low && column + kLanes <= link->high) || all_true(x, uniform))
                break;
              [[fallthrough]];
            case Link::call:
              store(spilled[0]);
              call(*link, column, spilled[0], spilled[1]);
              with(value, spilled[1], false, kSecond);
              break;
            case Link::round:
              store(spilled[0]);
              link->rounding(spilled[0], kLanes);
              with(value, spilled[0], false, kSecond);
              break;
            default: __builtin_unreachable();
          }
        }
      }
      for (Link* link = links; link->op != Link::end; link++)
        for (Link::Lanes& operand : link->operands) operand.row += operand.row_step;
    }
  }
};

ChainLoop find_chain(int64_t length) {
  return length % Strip<8>::kLanes == 0   ? Strip<8>::run
         : length % Strip<4>::kLanes == 0 ? Strip<4>::run
         : length % Strip<2>::kLanes == 0 ? Strip<2>::run
                                          : nullptr;
}

}  // namespace
}  // namespace tw
