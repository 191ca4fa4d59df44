// The instructions, by family. One that is in no table is a vector loop under its own name.
#pragma once
#include <map>

#include "vm/program.h"

namespace tw {

using OpTable = std::map<std::string, Handler>;

extern const OpTable kControlOps, kIntegerOps, kPointerOps, kElementwiseOps, kShapeOps, kCombineOps,
    kMemoryOps, kNoteOps;

void elementwise(Program& p, const Instr& in);
// The same, but quicker, for the operations that most of a kernel is made of.
void float_arithmetic(Program& p, const Instr& in);

class Access;
// The two halves of a store whose value has no shadow. The first gives false, having done nothing,
// if the checks need the value before it is written. The second follows the write.
bool begin_store(Program& p, const Instr& in, Access& access);
void end_store(Program& p, const Instr& in, const Access& access);
// All of it.
void store_to(Program& p, const Instr& in, Access& access, const Plane& taint = {});

void run_chain(Program& p, const Instr& in);

inline Value operand_list(const Program& p, const Instr& in, int i) {
  return to_list(p.operand(in, i), p.operand_type(in, i), p.operand_shape(in, i));
}

// The result of an instruction's vector loop, without shadows.
Value compute(const Program& p, const Instr& in);

// The taint of a result that depends on the same lane of every operand.
Plane spread_taint(const Program& p, const Instr& in);

// A value with the same lanes and no shadows.
Value bare(const Value& value);

// Keeps `exact` as the shadow of `value` if any lane differs.
void attach_exact(Value& value, Plane exact, int32_t wrap_site, DType type, const Shape& shape);

// Whether each lane of a float is finite (0), infinite (1) or NaN (2).
Plane float_classes(const Value& value, DType type, const Shape& shape);

// Taints the lanes of `result` that are the first to be infinite or NaN, and clears the finite
// ones. `inputs` holds, for each lane, the worst class among the lanes that it was computed from.
void watch_finite(Program& p, const Instr& in, const Plane& inputs, Value& result);

}  // namespace tw
