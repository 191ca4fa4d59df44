// Greedy decoding with no Python: decode NEW_TOKENS TOKEN...
// ship.py builds it, and defines TOKENS, WORDS and CACHE_BYTES from the model.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "gpt2.h"

#ifdef ON_GPU
#include <cuda_runtime.h>
#endif

namespace {

void require(bool holds, const char* complaint) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", complaint);
  std::exit(1);
}

void require(tw_status status) { require(status == TW_OK, gpt2_last_error()); }

#ifdef ON_GPU
void require(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

void* allocate(size_t size_bytes) {
  void* memory;
  require(cudaMalloc(&memory, size_bytes));
  return memory;
}

void wait() { require(cudaDeviceSynchronize()); }

void copy(void* to, const void* from, size_t size_bytes) {
  require(cudaMemcpy(to, from, size_bytes, cudaMemcpyDefault));
}
#else
void* allocate(size_t size_bytes) { return std::malloc(size_bytes); }
void wait() {}
void copy(void* to, const void* from, size_t size_bytes) { std::memcpy(to, from, size_bytes); }
#endif

// Converts to whichever pointer the header has for the cache's dtype.
struct Memory {
  void* address;
  template <typename T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

long number(const char* text, long limit) {
  char* end;
  long value = std::strtol(text, &end, 10);
  require(*text && !*end && value >= 0 && value < limit, "a number is out of range");
  return value;
}

}  // namespace

int main(int argc, char** argv) {
  require(argc > 2, "usage: decode NEW_TOKENS TOKEN...");
  const int64_t prompt = argc - 2, added = number(argv[1], TOKENS + 1 - prompt), start = 0;
  std::vector<int64_t> text(prompt + added);
  for (int64_t at = 0; at < prompt; ++at) text[at] = number(argv[2 + at], WORDS);

  gpt2_instance* model;
  require(gpt2_create(nullptr, &model));
  Memory tokens{allocate(TOKENS * 8)}, position{allocate(8)}, cache{allocate(CACHE_BYTES)};
  copy(tokens.address, text.data(), prompt * 8);
  copy(position.address, &start, 8);

  // The first steps read the prompt, load the kernels and record the graph.
  constexpr int64_t kUntimed = 4;
  std::chrono::steady_clock::time_point began;
  for (int64_t step = 0; step < added; ++step) {
    if (step == kUntimed) {
      wait();
      began = std::chrono::steady_clock::now();
    }
    require(gpt2_run(model, nullptr, tokens, position, cache, step == 0 ? prompt : 1));
  }
  wait();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;

  copy(text.data(), tokens.address, text.size() * 8);
  std::printf("tokens:");
  for (int64_t token : text) std::printf(" %lld", static_cast<long long>(token));
  std::printf("\n");
  if (added > kUntimed) std::printf("tokens per second: %.1f\n", (added - kUntimed) / took.count());
  gpt2_destroy(model);
}
