#include "memory/ledger.h"

#include <pthread.h>

#include <vector>

namespace tw {
namespace {

// Never destroyed: torch frees tensors while the process exits.
auto& allocations = *new std::map<int64_t, std::shared_ptr<Allocation>>;

}  // namespace

Allocation::Allocation(int64_t address, int64_t size_bytes, bool written)
    : address(address),
      size_bytes(size_bytes),
      marks_{Bitmap(size_bytes), {}},
      maybe_marked_(!written) {
  if (!written) marks_.marked.assign(0, size_bytes, true);
}

void Allocation::set(int64_t begin, int64_t end, Mark mark) {
  if (!mark) {
    // Labels of written bytes are never looked at, so they can stay.
    if (maybe_marked_) marks_.marked.assign(begin, end, false);
    return;
  }
  const std::lock_guard guard(label_lock_);
  if (mark == kUnwritten) marks_.labels.erase(begin, end);
  else marks_.labels.assign(begin, end, mark);
  marks_.marked.assign(begin, end, true);
  clean_prefix_ = std::min<int64_t>(clean_prefix_, begin);
  maybe_marked_ = true;
}

void Allocation::visit(int64_t begin, int64_t end,
                       const std::function<void(int64_t, int64_t, Mark)>& action) {
  struct Part {
    int64_t begin, end;
    Mark mark;
  };
  std::vector<Part> parts;  // collected first, since `action` may set marks here
  {
    const std::lock_guard guard(label_lock_);
    const Mark plain = make_mark(kUnwritten, marks_.last_store);
    marks_.marked.each_run(begin, end, [&](int64_t at, int64_t stop) {
      marks_.labels.visit(at, stop, [&](int64_t from, int64_t to, Mark mark) {
        if (at < from) parts.push_back({at, from, plain});
        parts.push_back({from, at = to, mark});
      });
      if (at < stop) parts.push_back({at, stop, plain});
    });
  }
  for (const Part& part : parts) action(part.begin, part.end, part.mark);
}

bool Allocation::has_marks() {
  if (!maybe_marked_) return false;
  const std::lock_guard guard(label_lock_);
  clean_prefix_ = marks_.marked.find(clean_prefix_, size_bytes, true);
  maybe_marked_ = clean_prefix_ < size_bytes;
  if (!maybe_marked_) marks_.labels.clear();
  return maybe_marked_;
}

void Allocation::restore(const Marks& saved) {
  marks_ = saved;
  clean_prefix_ = 0;
  maybe_marked_ = true;
}

std::mutex& ledger_lock() {
  static std::mutex* lock = [] {
    // A data loader forks while other threads allocate.
    auto unlock = [] { ledger_lock().unlock(); };
    pthread_atfork([] { ledger_lock().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *lock;
}

std::shared_ptr<Allocation> find_allocation(int64_t address) {
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const auto& found = std::prev(after)->second;
  return address < found->address + found->size_bytes ? found : nullptr;
}

void add_allocation(int64_t address, int64_t size_bytes, bool written) {
  if (!size_bytes) return;
  auto allocation = std::make_shared<Allocation>(address, size_bytes, written);
  const std::lock_guard guard(ledger_lock());
  allocations[address] = std::move(allocation);
}

void remove_allocation(int64_t address) {
  const std::lock_guard guard(ledger_lock());
  allocations.erase(address);
}

}  // namespace tw
