// All of the runtime but its device, as one unit, since the standard headers take most of the time.
#include "call.cpp"
#include "dump.cpp"
#include "graph.cpp"
#include "instance.cpp"
#include "memory.cpp"
#include "numbers.cpp"
#include "tuning.cpp"
