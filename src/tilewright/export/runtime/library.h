// What the generated code says about itself, and what it asks of the runtime.
#pragma once
#include <stddef.h>

#include <initializer_list>

#include "numbers.h"

// Defines `name` as the contents of a file, followed by a zero byte.
#define TW_EMBED(name, path)                                              \
  __asm__(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" path \
          "\"\n.byte 0\n"                                                 \
          ".popsection");                                                 \
  extern "C" __attribute__((visibility("hidden"))) const char name[]

// A step stays a function of its own, which keeps a long chain quick to compile.
#define TW_STEP __attribute__((noinline))

#define TW_API extern "C" __attribute__((visibility("default")))

namespace tw {

template <class T>
using List = std::initializer_list<T>;

template <class T>
struct Array {
  const T* items;
  int count;
  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

enum KernelFlags {
  kOverlaps = 1,  // programmatic dependent launch
  kCooperative = 2,
  kWaits = 4,         // on the CPU: its programs may wait for each other
  kAwaitsInputs = 8,  // it touches no memory until the kernel before it ends, so they may overlap
};

struct Kernel {
  int number;
  const char* name;
  const char* code;
  int threads;  // in a block
  int shared_bytes;
  int cluster;  // blocks
  int flags;
  int64_t scratch_bytes;   // for each block
  int64_t work;            // on the CPU: roughly how many lanes a program computes
  int toolkit;             // the CUDA release that assembled it: 13040 for 13.4
  const char* assertions;  // on the CPU: their messages
};

// How TMA is to move a kernel's blocks, in the driver's terms.
struct TensorMapFormat {
  int dtype, itemsize, swizzle;
  bool pad_with_nan;
  uint32_t block[5];
};

// One storage of the constants, and its place in their memory.
struct Block {
  int64_t offset, size_bytes;
};

struct Constant {
  const char* name;
  int block;  // or -1 for a variable
  int64_t offset, size_bytes;
};

// What a weights file must be like to fit this library.
struct WeightsFile {
  const char* text;  // that starts its header
  int64_t size_bytes;
  // For each: where the file has it, its block, where it goes there, the bytes of a run, the number
  // of axes, and a count and a step for each. A 0 ends the list.
  const int64_t* tensors;
};

struct Parameter {
  const char* name;
  char kind;  // 'p'ointer, 'i'nteger or 'r'eal
};

struct Grid {
  bool is_empty() const { return x <= 0 || y <= 0 || z <= 0; }
  Int x, y = 1, z = 1;
};

struct Span {
  Ptr start;
  Int size_bytes;
};

struct Named {
  const char* name;
  tw_value value;
};

tw_value tensor(const char* dtype, Ptr data, List<Int> shape, List<Int> strides,
                bool on_host = false);
tw_value number(Int n);
tw_value number(double x);
tw_value flag(bool b);

class Call;
struct Instance;
struct Lane;
struct Residence;
using Once = void (*)(Call&);

struct Library {
  const char* name;
  void (*run)(Call&, const tw_word*);
  Array<Parameter> parameters;
  Array<const char*> architectures;
  Array<const char*> callbacks;
  Array<Block> blocks;
  Array<Constant> constants;
  Array<uint64_t> variables;  // as a new instance has them
  int kernel_count;
  int64_t all_bytes;  // of the blocks
  // A file of version 1 is an image of their memory, without the blocks of zeros at its end.
  WeightsFile weights, weights_1;
  bool graph_mode;  // of a new instance
};

extern const Library kLibrary;

// One call of the exported function. Its methods throw, and the C interface catches.
class Call {
 public:
  Call(Instance& instance, Residence& residence, Lane* lane, void* stream, tw_value* results);

  int architecture() const;
  // Checks a pointer that the caller gave.
  void input(const char* name, Ptr data, Int size_bytes, int itemsize);
  void describe(int result, const tw_value& value);
  bool only_describes() const { return results_; }

  // The numbers that the function keeps from call to call.
  tw_word variable(int number) const;
  void store(int number, tw_word word);

  Ptr constant(int block);
  // Runs `prepare` on first use, and again whenever a constant is replaced.
  void once(Once prepare);
  // Memory that the last `once` fills from the constants, and that every later call reads.
  Ptr derived(int number, Int size_bytes);
  // Lays out the stream's workspace. A place is shared by tensors that are not alive together.
  void plan(List<Int> place_bytes);
  Ptr place(int number);
  // Memory outside the workspace, which lasts until the stream's next call.
  Ptr buffer(Int size_bytes);
  Ptr host_buffer(Int size_bytes);
  Ptr table(List<Arg> words);
  // Kernels take results to be aligned, so one that is not is made elsewhere and copied.
  Ptr result(const char* name, Ptr given, Int size_bytes);
  // All are, if one overlaps an input.
  void stage_results(bool are_apart);

  // An empty grid launches nothing. The scratch pointers are added here.
  void launch(const Kernel& kernel, Grid grid, List<Arg> arguments);
  Arg tensor_map(const TensorMapFormat& format, Ptr base, List<Int> shape, List<Int> strides);
  void fill(Ptr to, int byte, Int size_bytes);
  void copy(Ptr to, Ptr from, Int size_bytes);
  // These wait for the stream.
  void copy_with_host(Ptr to, Ptr from, Int size_bytes);
  void fill_host(Ptr to, int byte, Int size_bytes);
  Int read_int(Ptr from, int itemsize, bool on_host, bool is_signed);
  double read_real(Ptr from, int itemsize, bool on_host, bool is_bfloat);

  void callback(int number, List<tw_value> values);
  bool has_any_of(List<Int> callbacks) const;
  void dump(const char* kernel, bool after, List<Named> arguments);

  // Runs the candidate that is fastest for `key`. Timing them leaves `written` as it was.
  template <class Run>
  void tuned(int group, List<Int> key, int candidates, List<Span> written, Run run) {
    const auto attempt = [](void* what, int candidate) { (*static_cast<Run*>(what))(candidate); };
    run(choose(group, key, candidates, written, attempt, &run));
  }
  // Tells of a choice that was made at export.
  void known(int group, List<Int> key, int candidate);

  void finish();

 private:
  using Attempt = void (*)(void*, int);
  int choose(int group, List<Int> key, int candidates, List<Span> written, Attempt, void* what);
  void submit();
  void flush();
  void refuse_in_capture(const char* what) const;

  Instance& instance_;
  Residence& residence_;
  Lane* lane_;
  void* stream_;
  tw_value* results_;
  bool defers_;  // steps are collected, to be replayed as a graph
  bool timing_ = false, stages_results_ = false;
  Once once_ = nullptr;
  // The nth request of a call gets the memory that the nth of the last call got.
  struct Requests {
    size_t buffers = 0, host_buffers = 0, tables = 0;
  } made_;

  friend void run_once(Instance&, Residence&, Once);
};

inline tw_word word(const void* pointer) { return {const_cast<void*>(pointer)}; }
inline tw_word word(int64_t integer) {
  tw_word made;
  return made.integer = integer, made;
}
inline tw_word word(double real) {
  tw_word made;
  return made.real = real, made;
}

// The C interface, with the library's name left off.
tw_status create(const char* weights, void* const* borrowed, Instance** instance);
void destroy(Instance* instance);
tw_status call(Instance* instance, void* stream, const tw_word* words, tw_value* results);
tw_status describe(Instance* instance, void* stream, const tw_word* words, tw_value* results,
                   int count);
tw_status set_constant(Instance* instance, const char* name, const void* data, int64_t size_bytes);
tw_status get_constant(Instance* instance, void* stream, const char* name, void* data,
                       int64_t size_bytes);
tw_status set_callback(Instance* instance, const char* name, tw_callback callback, void* user);
tw_status set_graph_mode(Instance* instance, int on);
tw_status set_dump_folder(Instance* instance, const char* folder);
const char* choices(Instance* instance);
const char* last_error();

}  // namespace tw
