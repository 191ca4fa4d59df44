// The probe attributes each piece of GPU work to the scope, Triton launch or torch op behind it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#define TW_EXPORT extern "C" __attribute__((visibility("default")))

struct _object;

namespace tw {

constexpr int64_t kEager = -1;        // in place of the scope of a graph's node
constexpr int64_t kUnknownNode = -2;  // likewise, for a graph that was captured unobserved
constexpr int64_t kUntimed = -1;      // in place of a start and an end
constexpr int32_t kHiddenSite = 1;    // of the profiler's own work

// Python gives the numbers. Zero is unknown.
struct Place {
  int32_t line = 0, module = 0;
  bool backward = false;
};

// What a node of autograd's knows of the forward op that made it.
struct Node {
  Place place;
  bool is_python = false;  // it may run Python of its own
};

// Of this thread, which is inside `node` unless that is null.
Place locate(const Node* node);
// Sets `launch_place`. `sys._getframe` passes over some frames without making an object of each.
void locate_launch(_object* get_frame, _object* skipped);
// The node that this thread is in, or null.
const Node* current_node();
// An op is about to run, and may make nodes.
void note_forward(const Node& node);
Node node_of(uint64_t thread, int64_t number);

// The clock that CUPTI is given too. torch.profiler leaves behind one that counts cycles.
inline uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// What the host was doing when it submitted some work.
struct Origin {
  int32_t scope = 0, visit = 0;  // a visit is one entry into a scope
  int32_t site = 0;              // a number that Python gives to a Triton launch
  int32_t call = 0;              // a torch op with its shapes
  bool first = false;            // whether this is the first work of that call
  Place place;
  int64_t time_ns = 0;
  int64_t overhead_ns = 0;  // that the profiler has spent on itself so far, where it was timed
};

// A kernel, a copy or a fill that has ended.
struct Work {
  std::string_view name;
  int64_t device = 0, stream = 0, start_ns = 0, end_ns = 0, bytes = 0;
};

// This thread's scope in the low half, and the visit in the high half.
TW_EXPORT int64_t tw_scope();

// Of this thread. It counts as a submission of the torch op under way.
Origin current_origin();

// `node` is null unless the work is part of a graph. Then `origin` is that of the replay.
void add_work(const Work& work, const Origin& origin, const Origin* node);

// With no GPU to report work, it is added as it is submitted, and takes no time.
void simulate_work(const Origin& origin);
inline std::atomic<bool> simulating = false;

// What the script has had torch do so far, with no GPU. The host's time is predicted from these.
struct Effort {
  std::atomic<int64_t> ops = 0;    // called from Python, views included
  std::atomic<int64_t> nodes = 0;  // of autograd's, that have run
};
inline Effort effort;

inline thread_local int64_t current_site = 0;
inline thread_local Place launch_place;  // of that site's launch

inline std::atomic<int64_t> overhead_ns = 0;

// Descriptions of torch calls are numbered from 1. The outputs are known only when a call ends.
struct Call {
  int32_t number = 0;
  bool has_outputs = false;
};
Call intern_call(std::string_view inputs);
void describe_outputs(int32_t call, std::string_view outputs);

}  // namespace tw
