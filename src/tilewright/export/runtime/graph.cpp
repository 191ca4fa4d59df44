// Graph mode. A call's steps are collected and compared with those of an earlier call, so a new
// pointer or size costs only an update of the nodes that it reaches.
#include <string.h>

#include "state.h"

namespace tw {
namespace {

constexpr size_t kMaxGraphs = 64;

bool same_kernels(const Batch& a, const Batch& b) {
  if (a.steps.size() != b.steps.size()) return false;
  for (size_t i = 0; i < a.steps.size(); i++) {
    const Work &left = a.steps[i].work, &right = b.steps[i].work;
    if (left.kind != right.kind || left.kernel != right.kernel) return false;
  }
  return true;
}

bool same_step(const Batch& a, const Batch& b, size_t i) {
  const Work &left = a.steps[i].work, &right = b.steps[i].work;
  const size_t first = a.steps[i].first_word, count = a.steps[i].word_count;
  return left.to == right.to && left.from == right.from &&
         !memcmp(left.sizes, right.sizes, sizeof left.sizes) &&
         (!count || !memcmp(&a.words[first], &b.words[first], count * sizeof(int64_t)));
}

bool bring_up_to_date(CachedGraph& cached, Batch& batch) {
  for (size_t i = 0; i < batch.steps.size(); i++) {
    if (same_step(cached.batch, batch, i)) continue;
    const Batch::Step& step = batch.steps[i];
    if (!cached.nodes[i] ||
        !device::update(cached.graph, cached.nodes[i], step.work, batch.parameters_of(step)))
      return false;
  }
  return true;
}

void capture(CachedGraph& cached, Batch& batch, void* stream) {
  device::begin_capture(stream);
  try {
    const Kernel* last = nullptr;
    for (const Batch::Step& step : batch.steps) {
      Work work = step.work;
      work.in_graph = true;
      work.follows_overlap = last && last->flags & kAwaitsInputs;
      last = work.kernel;
      device::issue(work, batch.parameters_of(step), stream);
      cached.nodes.push_back(device::last_node(stream));
    }
  } catch (...) {
    try {
      device::end_capture(stream, cached.graph);
    } catch (const Error&) {  // the first error says more
    }
    throw;
  }
  device::end_capture(stream, cached.graph);
}

}  // namespace

void Lane::replay(void* stream) {
  std::list<CachedGraph> chosen;  // dropped if anything fails
  for (auto each = graphs.begin(); each != graphs.end(); ++each) {
    if (!same_kernels(each->batch, batch)) continue;
    chosen.splice(chosen.begin(), graphs, each);
    break;
  }
  if (chosen.empty() || !bring_up_to_date(chosen.front(), batch)) {
    const device::Unrestricted unrestricted;
    chosen.clear();
    try {
      capture(chosen.emplace_back(), batch, side_stream());
    } catch (const Error&) {  // such as when another thread waits for the whole device meanwhile
      for (const Batch::Step& step : batch.steps)
        device::issue(step.work, batch.parameters_of(step), stream);
      return;
    }
    if (graphs.size() >= kMaxGraphs) graphs.pop_back();
  }
  device::replay(chosen.front().graph, stream);
  std::swap(chosen.front().batch, batch);
  graphs.splice(graphs.begin(), chosen);
}

}  // namespace tw
