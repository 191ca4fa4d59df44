// What is checked about an access once its runs are known to be safe to touch.
#pragma once
#include "vm/access.h"

namespace tw {

// Taints the lanes that read unwritten memory.
void read_marks(Program& p, const Instr& in, Access& access);

// Marks the bytes that get a lane which `taint` shows to be unwritten, and clears the others.
// Runs must be in order if any lane is.
void write_marks(Program& p, const Instr& in, const Access& access, const Plane& taint);

// Feeds the current pass of race detection. `content` holds what a write is about to store, as
// memory holds it; runs must be in order in every pass but the first.
void watch_races(Program& p, const Instr& in, Access& access, Touch touch, const char* content);

// Remembers a store, or looks whether a load reads what another lane has stored.
void watch_barriers(Program& p, const Instr& in, const Access& access, Touch touch);

}  // namespace tw
