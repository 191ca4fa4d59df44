// A `chain` instruction does the work of the float instructions that follow it, in one pass over
// their tiles. If anything needs a closer look it does nothing, and they run one by one.
// A chain that feeds a store does that too, and writes to the tensor in place of a tile.
#pragma once
#include <vector>

#include "lanes/lanes.h"

namespace tw {

struct Instr;

struct Chain {
  // `header` is followed by the chain's instructions, and its parameter says how many.
  Chain(const Instr& header);

  // Where an operand of a link is: in a register's tile, or else in a strip of its own.
  struct Place {
    int32_t link, operand, reg, strip;
  };
  std::vector<Link> links;
  std::vector<Place> inputs, temporaries, outputs;
  std::vector<int32_t> dying;
  bool feeds_store = false;  // the next instruction stores its result, which nothing else reads
};

}  // namespace tw
