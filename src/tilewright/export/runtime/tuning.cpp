// Autotuning on first use.
#include "state.h"

namespace tw {
namespace {

constexpr int kMaxRuns = 20;
constexpr double kEnoughMs = 10;

std::vector<int64_t> full_key(int group, List<Int> key) {
  std::vector<int64_t> full{group};
  for (const Int part : key) full.push_back(part.value);
  return full;
}

}  // namespace

void Call::known(int group, List<Int> key, int candidate) {
  const std::lock_guard guard(residence_.lock);
  residence_.choices.try_emplace(full_key(group, key), candidate);
}

int Call::choose(int group, List<Int> key, int candidates, List<Span> written, Attempt attempt,
                 void* what) {
  const auto remembered = [&] {
    const std::lock_guard guard(residence_.lock);
    const auto found = residence_.choices.find(full_key(group, key));
    return found == residence_.choices.end() ? -1 : found->second;
  };
  if (const int chosen = remembered(); chosen >= 0) return chosen;
  // Nothing runs during a capture, so nothing can be timed.
  if (lane_->captured || timing_) return 0;
  const std::lock_guard alone(residence_.tuning);
  if (const int chosen = remembered(); chosen >= 0) return chosen;

  const device::Unrestricted unrestricted;
  flush();
  std::vector<Memory> saved;
  for (const Span& span : written) {
    const Memory& copy = saved.emplace_back(max(span.size_bytes, 0).value);
    if (copy.data) device::copy(copy.data, span.start.data, copy.size_bytes, stream_);
  }
  struct Trial {
    Attempt attempt;
    void* what;
    int candidate;
  } trial{attempt, what, 0};
  const auto run = [](void* given) {
    const Trial& trial = *static_cast<Trial*>(given);
    trial.attempt(trial.what, trial.candidate);
  };
  const Requests before = made_;
  const auto restore = [&] {
    made_ = before;
    lane_->batch.clear();
    for (size_t i = 0; i < saved.size(); i++)
      if (saved[i].data)
        device::copy(written.begin()[i].start.data, saved[i].data, saved[i].size_bytes, stream_);
  };

  int best = -1;
  double best_ms = 0;
  Error failure{TW_UNSUPPORTED, "no autotune config can run"};
  timing_ = true;
  for (; trial.candidate < candidates; trial.candidate++) {
    try {
      double spent_ms = 0;
      for (int runs = 0; runs < kMaxRuns && spent_ms < kEnoughMs; runs++) {
        const double ms = device::time_ms(stream_, run, &trial);
        restore();
        if (!runs && !device::kIsHost) continue;  // it loaded the kernel
        spent_ms += ms;
        if (best < 0 || ms < best_ms) best = trial.candidate, best_ms = ms;
      }
    } catch (const Error& error) {  // as Triton passes over a config that does not fit the GPU
      failure = error;
      restore();
    }
  }
  timing_ = false;
  device::synchronize(stream_);
  if (best < 0) throw failure;
  known(group, key, best);
  return best;
}

}  // namespace tw
