// Totals of the work seen so far, and a timeline of bounded length.
#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "probe.h"

namespace tw {
namespace {

// Python reads these two as rows of int64.
struct Total {
  int64_t scope, captured_scope, site, call, first, name, device, untimed;
  int64_t line, module, backward;
  int64_t count, time_ns, overlap_ns, bytes;
};
struct Event {
  int64_t total, visit, stream, start_ns, end_ns, submitted_ns, overhead_ns;
  int64_t ops = effort.ops, nodes = effort.nodes;
};

class Texts {
 public:
  int32_t number(std::string_view text) {
    if (auto found = numbers_.find(text); found != numbers_.end()) return found->second;
    texts_.emplace_back(text);
    return numbers_[texts_.back()] = texts_.size();
  }
  const std::string& operator[](int32_t number) const { return texts_[number - 1]; }

 private:
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, int32_t> numbers_;
};

struct Records {
  std::mutex mutex;
  std::map<std::array<int64_t, 11>, size_t> places;
  std::vector<Total> totals;
  std::vector<Event> events;
  size_t max_events = 0;
  std::map<std::pair<int64_t, int64_t>, Event> last_on_stream;
  Texts names;

  // These outlive a profile, as the graphs that refer to them do.
  std::mutex calls_mutex;
  Texts calls;
  std::unordered_map<int32_t, std::string> outputs;
  std::unordered_map<int64_t, std::vector<Origin>> simulated_graphs;
  std::atomic<int64_t> capturing = 0;
  std::atomic<bool (*)()> is_stream_captured = nullptr;  // the current one, of the virtual GPU
};

// Never destroyed: CUPTI's thread may deliver records while the process exits.
Records& records = *new Records;

int64_t copy_out(std::string_view text, char* out, int64_t room) {
  std::memcpy(out, text.data(), std::min<int64_t>(room, text.size()));
  return text.size();
}

template <class Row>
int64_t copy_rows(const std::vector<Row>& rows, char* out, int64_t room) {
  std::lock_guard lock(records.mutex);
  return copy_out({reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)}, out,
                  room);
}

}  // namespace

void add_work(const Work& work, const Origin& origin, const Origin* node) {
  const Origin& source = node ? *node : origin;
  std::lock_guard lock(records.mutex);
  const bool untimed = work.start_ns == kUntimed;
  const std::array<int64_t, 11> key{origin.scope,         node ? node->scope : kEager,
                                    source.site,          source.call,
                                    source.first,         records.names.number(work.name),
                                    work.device,          untimed,
                                    source.place.line,    source.place.module,
                                    source.place.backward};
  auto [place, is_new] = records.places.try_emplace(key, records.totals.size());
  if (is_new) std::memcpy(&records.totals.emplace_back(), key.data(), sizeof key);
  Total& total = records.totals[place->second];
  total.count++;
  total.time_ns += work.end_ns - work.start_ns;
  total.bytes += work.bytes;
  if (untimed) return;

  const Event event{int64_t(place->second), origin.visit,   work.stream,       work.start_ns,
                    work.end_ns,            origin.time_ns, origin.overhead_ns};
  Event& last = records.last_on_stream[{work.device, work.stream}];
  if (last.start_ns <= event.start_ns && event.start_ns < last.end_ns)
    total.overlap_ns += std::min(last.end_ns, event.end_ns) - event.start_ns;
  last = event;
  if (source.site != kHiddenSite && records.events.size() < records.max_events)
    records.events.push_back(event);
}

void simulate_work(const Origin& origin) {
  if (int64_t graph = records.capturing; graph && records.is_stream_captured.load()()) {
    std::lock_guard lock(records.calls_mutex);
    records.simulated_graphs[graph].push_back(origin);
  } else {
    add_work({}, origin, nullptr);
  }
}

Call intern_call(std::string_view inputs) {
  std::lock_guard lock(records.calls_mutex);
  const int32_t number = records.calls.number(inputs);
  return {number, records.outputs.contains(number)};
}

void describe_outputs(int32_t call, std::string_view outputs) {
  std::lock_guard lock(records.calls_mutex);
  records.outputs.try_emplace(call, outputs);
}

TW_EXPORT void tw_clear(int64_t max_events) {
  std::lock_guard lock(records.mutex);
  records.places.clear();
  records.last_on_stream.clear();
  std::vector<Total>().swap(records.totals);
  std::vector<Event>().swap(records.events);
  records.max_events = max_events;
}

TW_EXPORT int64_t* tw_site_address() { return &current_site; }
TW_EXPORT void tw_add_overhead(int64_t time_ns) { overhead_ns += time_ns; }
TW_EXPORT void tw_simulate_launch() { simulate_work(current_origin()); }

// The host has waited for the GPU from then until now. The place is that of the last launch noted.
TW_EXPORT void tw_note_wait(int64_t start_ns) {
  Origin origin = current_origin();
  origin.time_ns = start_ns;
  const int64_t end_ns = now_ns();
  add_work({.stream = -1, .start_ns = end_ns, .end_ns = end_ns}, origin, nullptr);
}

TW_EXPORT void tw_simulate_capture(int64_t graph, bool (*is_stream_captured)()) {
  if (graph) records.is_stream_captured = is_stream_captured;
  records.capturing = graph;
}

TW_EXPORT void tw_simulate_replay(int64_t graph) {
  const Origin origin = current_origin();
  std::lock_guard lock(records.calls_mutex);
  for (const Origin& node : records.simulated_graphs[graph]) add_work({}, origin, &node);
}

// Each of these fills as much of `out` as it has room for, and returns the size of the whole.
TW_EXPORT int64_t tw_read_totals(int64_t, char* out, int64_t room) {
  return copy_rows(records.totals, out, room);
}

TW_EXPORT int64_t tw_read_events(int64_t, char* out, int64_t room) {
  return copy_rows(records.events, out, room);
}

TW_EXPORT int64_t tw_read_name(int64_t number, char* out, int64_t room) {
  std::lock_guard lock(records.mutex);
  const std::string& name = records.names[number];
  int status = -1;
  char* plain = name.starts_with("_Z") ? abi::__cxa_demangle(name.c_str(), 0, 0, &status) : nullptr;
  const int64_t size = copy_out(status == 0 ? std::string_view(plain) : name, out, room);
  std::free(plain);
  return size;
}

TW_EXPORT int64_t tw_read_inputs(int64_t call, char* out, int64_t room) {
  std::lock_guard lock(records.calls_mutex);
  return copy_out(records.calls[call], out, room);
}

TW_EXPORT int64_t tw_read_outputs(int64_t call, char* out, int64_t room) {
  std::lock_guard lock(records.calls_mutex);
  const auto found = records.outputs.find(call);
  return found == records.outputs.end() ? 0 : copy_out(found->second, out, room);
}

}  // namespace tw
