// Drives any export named `subject` that takes one float matrix and returns one float tensor.
//
//   main run MODE CASES RESULTS THREADS ROUNDS   each thread has a stream, and writes RESULTS.n
//   main time MODE ROWS COLUMNS CALLS            prints the microseconds of a call
//
// MODE is plain, graph (the library's own) or captured (in a graph of the caller's). A case is
// three int64 (rows, columns, floats of misalignment) and the matrix. A result is two int64 (the
// status, the floats that follow) and the tensor.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <string>
#include <thread>
#include <vector>

#include "subject.h"

namespace {

#define CHECK(call)                                                           \
  if (const int status = (call)) {                                            \
    fprintf(stderr, "%s gave %d. %s\n", #call, status, subject_last_error()); \
    _Exit(1);                                                                 \
  }

struct Case {
  int64_t rows, columns, skew;
  std::vector<float> values;
};

struct Result {
  int64_t status;
  std::vector<float> values;
};

// It ends where its allocation ends, so that compute-sanitizer sees any overrun.
struct Tensor {
  Tensor(int64_t count, int64_t skew) : skew(skew) {
    if (count) CHECK(cuMemAlloc(&start, (count + skew) * sizeof(float)));
  }
  ~Tensor() {
    if (start) cuMemFree(start);
  }
  CUdeviceptr address() const { return start ? start + skew * sizeof(float) : 0; }
  float* data() const { return reinterpret_cast<float*>(address()); }
  CUdeviceptr start = 0;
  int64_t skew;
};

CUcontext context;
subject_instance* instance;
std::string mode;

CUstream new_stream() {
  CUstream stream;
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

int64_t elements(const tw_value& value) {
  int64_t count = 1;
  for (int axis = 0; axis < value.rank; axis++) count *= value.shape[axis];
  return count;
}

void copy(CUdeviceptr to, CUdeviceptr from, size_t floats, CUstream stream) {
  if (floats) CHECK(cuMemcpyAsync(to, from, floats * sizeof(float), stream));
}

Result run(const Case& given, CUstream stream) {
  const Tensor x(given.values.size(), given.skew);
  tw_value layout;
  if (const int status =
          subject_describe(instance, stream, x.data(), given.rows, given.columns, &layout))
    return {status, {}};
  Result result{0, std::vector<float>(elements(layout))};
  const Tensor out(result.values.size(), given.skew);
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  if (mode == "captured") {
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    result.status = subject_run(instance, stream, x.data(), given.rows, given.columns, out.data());
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&executable, graph, 0));
  }
  // Only now, so that a call which ran during the capture would have seen no input.
  copy(x.address(), CUdeviceptr(given.values.data()), given.values.size(), stream);
  for (int replays = 0; graph && !result.status && replays < 2; replays++)
    CHECK(cuGraphLaunch(executable, stream));
  if (!graph)
    result.status = subject_run(instance, stream, x.data(), given.rows, given.columns, out.data());
  if (result.status) result.values.clear();
  copy(CUdeviceptr(result.values.data()), out.address(), result.values.size(), stream);
  CHECK(cuStreamSynchronize(stream));
  if (graph) cuGraphExecDestroy(executable), cuGraphDestroy(graph);
  return result;
}

std::vector<Case> read_cases(const char* path) {
  std::vector<Case> cases;
  FILE* file = fopen(path, "rb");
  CHECK(!file);
  for (int64_t sizes[3]; fread(sizes, sizeof sizes, 1, file);) {
    std::vector<float> values(sizes[0] * sizes[1]);
    CHECK(fread(values.data(), sizeof(float), values.size(), file) != values.size());
    cases.push_back({sizes[0], sizes[1], sizes[2], values});
  }
  fclose(file);
  return cases;
}

// Each thread starts at another case, so that they load, tune and allocate against each other.
void run_all(const std::vector<Case>& cases, const std::string& path, int thread, int rounds) {
  const CUstream stream = new_stream();
  FILE* file = fopen((path + "." + std::to_string(thread)).c_str(), "wb");
  CHECK(!file);
  for (int round = 0; round < rounds; round++) {
    std::vector<Result> results(cases.size());
    for (size_t n = thread; n < thread + cases.size(); n++)
      results[n % cases.size()] = run(cases[n % cases.size()], stream);
    for (const Result& result : results) {
      const int64_t head[] = {result.status, int64_t(result.values.size())};
      fwrite(head, sizeof head, 1, file);
      if (head[1]) fwrite(result.values.data(), sizeof(float), head[1], file);
    }
  }
  CHECK(fclose(file));
  CHECK(cuStreamDestroy(stream));
}

double now_us() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

void time_calls(int64_t rows, int64_t columns, int calls) {
  const CUstream stream = new_stream();
  const Tensor x(rows * columns, 0), out(rows * columns, 0);
  CHECK(cuMemsetD8Async(x.address(), 0, rows * columns * sizeof(float), stream));
  double best_us = 1e30;
  for (int repeat = 0; repeat < 8; repeat++) {
    const double start = now_us();
    for (int call = 0; call < calls; call++)
      CHECK(subject_run(instance, stream, x.data(), rows, columns, out.data()));
    CHECK(cuStreamSynchronize(stream));
    best_us = std::min(best_us, (now_us() - start) / calls);
  }
  printf("%f\n", best_us);
}

}  // namespace

int main(int count, char** words) {
  CHECK(count < 6);
  mode = words[2];
  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(subject_create(nullptr, &instance));
  CHECK(subject_set_graph_mode(instance, mode == "graph"));
  if (words[1] == std::string("time")) {
    time_calls(atoi(words[3]), atoi(words[4]), atoi(words[5]));
  } else {
    CHECK(count < 7);
    const std::vector<Case> cases = read_cases(words[3]);
    std::vector<std::thread> threads;
    for (int thread = 0; thread < atoi(words[5]); thread++)
      threads.emplace_back(run_all, cases, std::string(words[4]), thread, atoi(words[6]));
    for (std::thread& thread : threads) thread.join();
  }
  subject_destroy(instance);
}
