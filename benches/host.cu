// What calls cost on the host. Run as `host CALLS`; prints each name, microseconds a call, and no checksum.
#include <functional>
#include <thread>

#include "bench.h"

__global__ void empty() {}

__global__ void touch(int *out, int at) {
  if (threadIdx.x == 0) out[at] = 1;
}

__global__ void touch_indirectly(int *out, const int *index) {
  if (threadIdx.x == 0) out[*index] = 1;
}

// The best of several rounds, since other work on the host only ever adds time.
static void report(const char *name, int calls, const std::function<void()> &round) {
  double best = 1e9;
  for (int i = 0; i < 7; i++) {
    auto start = std::chrono::steady_clock::now();
    round();
    require(cudaDeviceSynchronize());
    best = std::min(best, std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  printf("%s %.4f -\n", name, best / calls);
}

int main(int argc, char **argv) {
  const int calls = atoi(argv[1]), span = 1 << 22;
  int *out = zeros<int>(span), *index = zeros<int>(1), counter = 0;
  if (calls == 0) {
    touch<<<1, 32>>>(out, 0);
    touch_indirectly<<<1, 32>>>(out, index);
    return cudaDeviceSynchronize();
  }
  auto repeat = [&](const char *name, auto call) {
    report(name, calls, [&] {
      for (int i = 0; i < calls; i++) call();
    });
  };
  repeat("empty-launch", [&] { empty<<<1, 32>>>(); });
  repeat("checked-launch", [&] { touch_indirectly<<<1, 32>>>(out, index); });
  repeat("counting-argument", [&] { touch<<<1, 32>>>(out, counter++ % span); });
  repeat("random-argument", [&] { touch<<<1, 32>>>(out, generator() % span); });
  repeat("two-kernels-in-turn", [&] { counter++ % 2 ? empty<<<1, 32>>>() : touch<<<1, 32>>>(out, 0); });
  report("8-threads", calls, [&] {
    std::vector<std::thread> threads;
    for (int t = 0; t < 8; t++)
      threads.emplace_back([&] {
        for (int i = 0; i < calls / 8; i++) empty<<<1, 32, 0, cudaStreamPerThread>>>();
        cudaStreamSynchronize(cudaStreamPerThread);
      });
    for (std::thread &thread : threads) thread.join();
  });
  std::vector<void *> live(5 * calls);
  for (void *&buffer : live) require(cudaMalloc(&buffer, 200));
  repeat("allocate-and-free", [&] {
    void *&buffer = live[generator() % live.size()];
    cudaFree(buffer);
    cudaMalloc(&buffer, 200);
  });
}
