// The two ways in which a launch hands out its programs.
#include <chrono>
#include <thread>

#include "launch/launch.h"

namespace tw {

using Steady = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Programs that never wait: threads take shares that last about a tenth of a millisecond.
void Launch::work(int worker) try {
  Program program(*this, worker);
  Worker& me = workers_[worker];
  FootprintLog footprints;
  const auto hired = Steady::now();
  for (int64_t share = 1;;) {
    // Programs that reach an atomic early run one after another anyway, and best on one thread.
    const bool useless = worker && me.waited > 100us && me.waited * 3 > Steady::now() - hired;
    std::unique_lock guard(lock_);
    const int64_t first = next_position_;
    const int64_t last = next_position_ = std::min(total, first + (useless ? 0 : share));
    me.position = first < last ? first : INT64_MAX;
    me.has_turn = false;
    guard.unlock();
    shares_taken_++;
    turn_passed_.notify_all();
    if (first == last) return;
    const auto began = Steady::now();
    for (int64_t position = first; position < last; position++) {
      if (stopped.load(std::memory_order_relaxed)) return;
      program.start(program_at(position));
      try {
        program.resume();
      } catch (const Stopped&) {
        // An earlier program might hang too, and then it is the one to report.
        program.take_turn();
        retire(program);
        return stop();
      }
      const bool gives_up = settings.batch && (needs_threads || !program.faults.empty());
      retire(program, &footprints);
      if (gives_up) return stop();
    }
    commit(footprints);
    const bool brief = Steady::now() - began < 100us;
    if (!program.updates.empty()) program.take_turn();
    done += last - first;
    // Shares shrink toward the end, so that the threads finish together.
    share =
        std::min<int64_t>(brief ? share * 2 : share / 2, (total - last) / (2 * workers_.size()));
    share = std::max<int64_t>(share, 1);
  }
} catch (const Stopped&) {
} catch (const std::bad_alloc&) {
  out_of_memory = true;
  stop();
}

void Launch::wait_for_turn(int worker) {
  Worker& me = workers_[worker];
  if (me.has_turn || workers_.size() == 1) return;
  const auto began = Steady::now();
  const auto is_over = [&] {
    return stopped || std::ranges::all_of(workers_, [&](const Worker& other) {
             return other.position >= me.position;
           });
  };
  std::unique_lock guard(lock_);
  // A turn is often shorter than it takes to wake a thread.
  while (!is_over() && Steady::now() - began < 200us) {
    const int64_t seen = shares_taken_;
    guard.unlock();
    while (shares_taken_ == seen && Steady::now() - began < 200us) std::this_thread::yield();
    guard.lock();
  }
  turn_passed_.wait(guard, is_over);
  if (stopped) throw Stopped{};
  me.has_turn = true;
  me.waited += Steady::now() - began;
}

// Programs that may wait for each other: one thread resumes each in turn. As on the GPU, only so
// many are alive at once, and a waiting one keeps its place.
void Launch::take_turns() {
  constexpr size_t kAlwaysAlive = 4;  // so that a queue of work is shared out, and races show
  using Status = Program::Status;
  std::deque<std::unique_ptr<Program>> alive;
  std::unique_ptr<Program> current;
  size_t stuck = 0;  // turns in a row that ended stuck
  int64_t idle = 0;  // turns since a program finished or changed what others poll
  bool starved = false;
  try {
    while (!stopped) {
      const bool room = next_position_ < total && int64_t(alive.size()) < settings.resident;
      starved |= idle >= int64_t(alive.size()) && !alive.empty();
      if (room && (starved || alive.size() < kAlwaysAlive)) {
        if (!current) current = std::make_unique<Program>(*this, 0);
        current->start(program_at(next_position_++));
        most_alive = std::max<int64_t>(most_alive, alive.size() + 1);
      } else if (alive.empty()) {
        return;
      } else if (stuck >= alive.size() || idle > settings.max_steps) {
        const Reason reason = stuck >= alive.size() ? Reason::deadlock : Reason::step_limit;
        for (const auto& program : alive)
          program->report({reason, program->waiting_at->site, -1, nullptr, total - next_position_});
        break;
      } else {
        current = std::move(alive.front());
        alive.pop_front();
      }
      const int64_t before = changes;
      const Status status = current->resume();
      stuck = status == Status::stuck ? stuck + 1 : 0;
      idle = status == Status::finished || changes != before ? 0 : idle + 1;
      if (status != Status::finished) {
        alive.push_back(std::move(current));
        continue;
      }
      starved = false;
      retire(*current);
      done++;
    }
  } catch (const Stopped&) {
    retire(*current);
  }
  for (const auto& program : alive) retire(*program);
  stop();
}

}  // namespace tw
