// The vector loops that do a program's arithmetic. They are compiled once for each instruction
// set, and the best set that the processor has is chosen when the engine loads.
#pragma once
#include <cstdint>

#include "tile/dtype.h"

namespace tw {

// `out[i] = f(in[0][i], in[1][i], ...)`. The output overlaps no input.
using Kernel = void (*)(void* out, const void* const* in, int64_t count);

// Combines the middle dimension of `in[outer][length][inner]`. A scan keeps every prefix.
using Fold = void (*)(void* out, const void* in, int64_t outer, int64_t length, int64_t inner);

// `out[m][n] = c[m][n] + a[m][k] * b[k][n]`, with room for `32 * k` lanes in `scratch`.
using Dot = void (*)(void* out, const void* a, const void* b, const void* c, int64_t m, int64_t n,
                     int64_t k, void* scratch);

// Rounds, or wraps, lanes in place to the values that a narrow type can hold.
using Round = void (*)(void* lanes, int64_t count);

// Converts between lanes and memory. Bits survive the round trip, those of NaNs included.
using Convert = void (*)(void* out, const void* in, int64_t count);

// One step of a chain, which takes a running value through several operations on float32.
struct Link {
  static constexpr int kOperands = 3, kMaxStripBytes = 512;
  // `keep_where` is a select, by `kernel`, that has the running value where its condition holds.
  // `put` stores some columns in a tensor, through `encode` if that is set.
  enum Op : int8_t {
    end,
    load,
    store,
    put,
    add,
    sub,
    sub_from,
    mul,
    square,
    div,
    div_into,
    keep_where,
    call,
    round
  };
  struct Lanes {
    char* row;               // null for the running value
    int32_t step, row_step;  // in bytes
    int8_t width;
    bool uniform;  // one lane stands for a row
  };
  Op op;
  int8_t arity;
  union {
    Kernel kernel;
    Round rounding;
    Convert encode;
  };
  Lanes operands[kOperands];
  int32_t low, high;  // the columns in which a `keep_where` is known to keep, or that are put
};
// Leaves the links past the last row. It has memory deliver a float for each lane from `ahead` on.
using ChainLoop = void (*)(Link* links, int64_t rows, int64_t length, const char* ahead);

// Lookups give null where there is no such loop, or none is needed.
struct Lanes {
  // `type` is the lane type of the last operand.
  Kernel (*kernel)(const char* name, DType type);
  // For a float operation of two operands: its loop when operand `which` is a single lane.
  Kernel (*with_scalar)(const char* name, DType type, int which);
  Fold (*fold)(const char* name, DType type);
  Fold (*scan)(const char* name, DType type);
  Dot (*dot)(DType type);
  ChainLoop (*chain)(int64_t row_length);
  Round (*round)(DType type, bool toward_zero);
  Convert (*decode)(DType type);
  Convert (*encode)(DType type);
  // The least and greatest of `count` signed integers.
  void (*bounds)(const void* in, int width, int64_t count, int64_t* out);
  // By the logarithm of a lane's bytes. Steps count lanes, and nothing need be aligned.
  void (*copy[5])(void* to, int64_t to_step, const void* from, int64_t from_step, int64_t count);
};

const Lanes& avx2_lanes();
const Lanes& avx512_lanes();
extern const Lanes& chosen_lanes;
constexpr auto lanes = []() -> const Lanes& { return chosen_lanes; };

// CUDA's libdevice by symbol, such as `__nv_tanhf`.
Kernel find_libdevice(const char* symbol);

}  // namespace tw
