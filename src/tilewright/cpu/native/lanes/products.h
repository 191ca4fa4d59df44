// Loops that combine many lanes into one: reductions, scans and matrix products.
#pragma once
#ifdef __FMA__
#include <immintrin.h>
#endif

#include "lanes/apply.h"

namespace tw {
namespace {

// A float sum stays accurate if no partial result takes in more terms than this, one by one.
constexpr int64_t kChain = 32;

template <class T, int bytes>
struct Vectors {
  typedef T Vector __attribute__((vector_size(bytes), aligned(sizeof(T)), may_alias));
};

// Each takes two lanes or two vectors. A NaN loses to a number, and integers have none.
constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kLeast = [](auto a, auto b) { return (a < b) | (b != b) ? a : b; };
constexpr auto kGreatest = [](auto a, auto b) { return (a > b) | (b != b) ? a : b; };
constexpr auto kEither = [](auto a, auto b) { return a | b; };
constexpr auto kParity = [](auto a, auto b) { return a ^ b; };

template <class T, auto combine, int bytes>
inline T fold_vector(const void* lanes) {
  if constexpr (bytes == sizeof(T)) {
    return *static_cast<const T*>(lanes);
  } else {
    const auto* halves = static_cast<const typename Vectors<T, bytes / 2>::Vector*>(lanes);
    const auto joined = combine(halves[0], halves[1]);
    return fold_vector<T, combine, bytes / 2>(&joined);
  }
}

template <class T, auto combine>
T fold_row(const T* row, int64_t length) {
  using Vector = typename Vectors<T, kVectorBytes>::Vector;
  constexpr int64_t kLanes = kVectorBytes / sizeof(T);
  if (length > 4 * kLanes * kChain) {
    const int64_t half = length / 2;
    return combine(fold_row<T, combine>(row, half),
                   fold_row<T, combine>(row + half, length - half));
  }
  if (length % (4 * kLanes)) {
    T total = row[0];
    for (int64_t i = 1; i < length; i++) total = combine(total, row[i]);
    return total;
  }
  // Four independent vectors hide the latency of each step.
  const Vector* at = reinterpret_cast<const Vector*>(row);
  Vector a = at[0], b = at[1], c = at[2], d = at[3];
  for (int64_t i = 4; i < length / kLanes; i += 4) {
    a = combine(a, at[i]), b = combine(b, at[i + 1]);
    c = combine(c, at[i + 2]), d = combine(d, at[i + 3]);
  }
  const Vector total = combine(combine(a, b), combine(c, d));
  return fold_vector<T, combine, kVectorBytes>(&total);
}

constexpr int64_t kColumns = 64;

// Combines `length` rows that lie `step` apart, of at most `kColumns` lanes each.
template <class T, auto combine>
void fold_columns(T* __restrict to, const T* __restrict from, int64_t length, int64_t step,
                  int64_t width) {
  if (length > kChain) {
    T rest[kColumns];
    const int64_t half = length / 2;
    fold_columns<T, combine>(to, from, half, step, width);
    fold_columns<T, combine>(rest, from + half * step, length - half, step, width);
    for (int64_t j = 0; j < width; j++) to[j] = combine(to[j], rest[j]);
    return;
  }
  for (int64_t j = 0; j < width; j++)
    to[j] = length > 1 ? combine(from[j], from[step + j]) : from[j];
  for (int64_t i = 2; i < length; i++)
    for (int64_t j = 0; j < width; j++) to[j] = combine(to[j], from[i * step + j]);
}

template <class T, auto combine>
void fold(void* out, const void* in, int64_t outer, int64_t length, int64_t inner) {
  T* to = static_cast<T*>(out);
  const T* from = static_cast<const T*>(in);
  for (int64_t o = 0; o < outer; o++, to += inner, from += length * inner) {
    if (inner == 1) *to = fold_row<T, combine>(from, length);
    else
      for (int64_t j = 0; j < inner; j += kColumns)
        fold_columns<T, combine>(to + j, from + j, length, inner,
                                 inner - j < kColumns ? inner - j : kColumns);
  }
}

// A running sum loses more than the GPU's tree does, so `Total` may be wider than `T`.
template <class T, class Total>
void running_sum(void* out, const void* in, int64_t outer, int64_t length, int64_t inner) {
  for (int64_t o = 0; o < outer; o++) {
    for (int64_t column = 0; column < inner; column += kColumns) {
      const int64_t width = inner - column < kColumns ? inner - column : kColumns;
      T* __restrict to = static_cast<T*>(out) + o * length * inner + column;
      const T* __restrict from = static_cast<const T*>(in) + o * length * inner + column;
      Total total[kColumns];
      for (int64_t j = 0; j < width; j++) total[j] = to[j] = from[j];
      for (int64_t i = 1; i < length; i++)
        for (int64_t j = 0; j < width; j++) to[i * inner + j] = total[j] += from[i * inner + j];
    }
  }
}

template <class T>
void bounds_of(const T* __restrict in, int64_t count, int64_t* out) {
  T low = in[0], high = in[0];
  for (int64_t i = 0; i < count; i++) {
    low = in[i] < low ? in[i] : low;
    high = in[i] > high ? in[i] : high;
  }
  out[0] = low;
  out[1] = high;
}

template <class T>
struct Product {
  using Vector = typename Vectors<T, kVectorBytes>::Vector;
  static constexpr int64_t kLanes = kVectorBytes / sizeof(T), kPanel = 2 * kLanes;

  static Vector multiply_add(T a, Vector b, Vector c) {
#ifdef __AVX512F__
    const Vector spread = a - Vector{};
    if constexpr (__is_same(T, float)) return _mm512_fmadd_ps(spread, b, c);
    if constexpr (__is_same(T, double)) return _mm512_fmadd_pd(spread, b, c);
#elif defined(__FMA__)
    const Vector spread = a - Vector{};
    if constexpr (__is_same(T, float)) return _mm256_fmadd_ps(spread, b, c);
    if constexpr (__is_same(T, double)) return _mm256_fmadd_pd(spread, b, c);
#endif
    return a * b + c;
  }

  // Six rows of two vectors leave, of sixteen registers, just enough for the operands.
  template <int rows>
  static void block(T* out, const T* a, const Vector* panel, const T* c, int64_t n, int64_t k) {
    Vector left[rows], right[rows];
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
      left[r] = *reinterpret_cast<const Vector*>(c + r * n);
      right[r] = *reinterpret_cast<const Vector*>(c + r * n + kLanes);
    }
#pragma GCC unroll 1
    for (int64_t i = 0; i < k; i++) {
      const Vector first = panel[2 * i], second = panel[2 * i + 1];
#pragma GCC unroll 6
      for (int r = 0; r < rows; r++) {
        left[r] = multiply_add(a[r * k + i], first, left[r]);
        right[r] = multiply_add(a[r * k + i], second, right[r]);
#ifdef __FMA__
        // Or the compiler loads all six rows' factors first, and spills.
        if constexpr (__is_same(T, float))
          asm volatile("" : "+v"(left[r]), "+v"(right[r])::"memory");
#endif
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
      *reinterpret_cast<Vector*>(out + r * n) = left[r];
      *reinterpret_cast<Vector*>(out + r * n + kLanes) = right[r];
    }
  }

  static void run(void* result, const void* left, const void* right, const void* addend, int64_t m,
                  int64_t n, int64_t k, void* scratch) {
    T* out = static_cast<T*>(result);
    const T *a = static_cast<const T*>(left), *b = static_cast<const T*>(right);
    const T* c = static_cast<const T*>(addend);
    Vector* panel = static_cast<Vector*>(scratch);
    int64_t column = 0;
    for (; column + kPanel <= n; column += kPanel) {
      // Rows of `b` lie a power of two apart, and would fight over a few sets of the cache.
      for (int64_t i = 0; i < k; i++)
        __builtin_memcpy(panel + 2 * i, b + i * n + column, 2 * kVectorBytes);
      for (int64_t row = 0; row < m;) {
        const int64_t rest = m - row, at = row * n + column;
        const int rows = rest >= 6 && rest != 8 ? 6 : rest >= 4 ? 4 : 1;
        (rows == 6   ? block<6>
         : rows == 4 ? block<4>
                     : block<1>)(out + at, a + row * k, panel, c + at, n, k);
        row += rows;
      }
    }
    for (int64_t row = 0; row < m && column < n; row++) {
      for (int64_t j = column; j < n; j++) out[row * n + j] = c[row * n + j];
      for (int64_t i = 0; i < k; i++)
        for (int64_t j = column; j < n; j++) out[row * n + j] += a[row * k + i] * b[i * n + j];
    }
  }
};

}  // namespace
}  // namespace tw
