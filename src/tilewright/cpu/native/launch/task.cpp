#include "launch/task.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <thread>
#include <vector>

namespace tw {

struct Task::Thread {
  enum State { idle, given, busy, dismissed };

  void set(State next) {
    const std::lock_guard guard(lock);
    state = next;
    changed.notify_all();
  }

  // Waking a thread takes tens of microseconds, and the next launch is often nearer than that.
  template <class Test>
  void await(Test test) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(600);
    while (!test() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    if (test()) return;
    std::unique_lock guard(lock);
    changed.wait(guard, test);
  }

  void serve() {
    fesetenv(FE_DFL_ENV);
    while (state != dismissed) {
      await([&] { return state != idle; });
      if (State expected = given; !state.compare_exchange_strong(expected, busy)) continue;
      work();
      set(idle);
    }
  }

  std::atomic<State> state = idle;
  std::function<void()> work;
  std::mutex lock;
  std::condition_variable changed;
  std::thread thread{&Thread::serve, this};
};

namespace {

struct IdleThreads {
  IdleThreads() {
    pthread_atfork([] { get().lock.lock(); }, [] { get().lock.unlock(); },
                   [] { get().threads.clear(), get().lock.unlock(); });
  }
  // An exported library may be unloaded, and its threads must not outlive its code.
  ~IdleThreads() {
    const std::lock_guard guard(lock);
    for (Task::Thread* each : std::exchange(threads, {})) {
      each->set(Task::Thread::dismissed);
      each->thread.join();
      delete each;
    }
  }
  static IdleThreads& get() {
    static IdleThreads idle;
    return idle;
  }

  std::mutex lock;
  std::vector<Task::Thread*> threads;
};

}  // namespace

Task::Task(std::function<void()> work) {
  IdleThreads& idle = IdleThreads::get();
  const std::lock_guard guard(idle.lock);
  if (idle.threads.empty()) idle.threads.push_back(new Thread);
  thread_ = idle.threads.back();
  idle.threads.pop_back();
  thread_->work = std::move(work);
  thread_->set(Thread::given);
}

Task::~Task() {
  if (auto expected = Thread::given;
      !thread_->state.compare_exchange_strong(expected, Thread::idle))
    thread_->await([&] { return thread_->state == Thread::idle; });
  IdleThreads& idle = IdleThreads::get();
  const std::lock_guard guard(idle.lock);
  idle.threads.push_back(thread_);
}

bool Task::wait_for(std::chrono::milliseconds limit) {
  std::unique_lock guard(thread_->lock);
  return thread_->changed.wait_for(guard, limit, [&] { return thread_->state == Thread::idle; });
}

}  // namespace tw
