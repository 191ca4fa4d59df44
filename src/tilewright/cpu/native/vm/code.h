// A kernel as the engine runs it: a list of instructions over typed registers.
#pragma once
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "lanes/lanes.h"
#include "tile/plane.h"

namespace tw {

class Program;
struct Instr;

using Handler = void (*)(Program&, const Instr&);

// Python's `Flag` has the same values, and says what each means.
enum Flag : uint32_t {
  kTracked = 1 << 0,
  kVolatile = 1 << 1,
  kAtomic = 1 << 2,
  kAcquire = 1 << 3,
  kRelease = 1 << 4,
  kAddressOnly = 1 << 5,
  kUnfenced = 1 << 6,
  kSpins = 1 << 7,
  kPerLane = 1 << 8,
  kToZero = 1 << 9,
  kUnused = 1 << 10,
  kInvariant = 1 << 11,
};

struct Instr {
  Handler run;
  Kernel kernel = nullptr;
  Kernel with_scalar[2] = {};  // by which operand is the scalar
  Fold fold = nullptr;         // that does what the combiner of a reduction or a scan does
  Round round = nullptr;       // to the type of the result
  bool loads = false;
  uint32_t flags;
  int32_t site;  // names the instruction in faults
  std::vector<int32_t> results, operands;
  std::vector<int32_t> dying;  // registers that nothing reads after this
  std::vector<int64_t> params;
  std::string detail;  // the operation of an atomic, a reduction or a scan
};

struct Register {
  DType type;
  const Shape* shape;  // null in a combiner, which runs on as many lanes as it is given
  int64_t bits;        // of a constant
};

struct Code {
  // Reads what Python's `assemble` writes. Throws `Unsupported`.
  explicit Code(const char* text);

  bool narrows(int32_t site) const { return narrowing_sites_.contains(site); }

  std::vector<Register> registers;
  std::vector<int32_t> parameters;
  std::vector<Instr> instrs;
  bool polls_volatile = false;

 private:
  std::deque<Shape> shapes_;
  std::set<int32_t> narrowing_sites_;
};

struct Unsupported {
  int32_t site;
};

}  // namespace tw
