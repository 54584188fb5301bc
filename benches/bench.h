// Shared by the benchmarks: random inputs, timing, and a checksum of each result.
#pragma once
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define GID (blockIdx.x * blockDim.x + threadIdx.x)

inline void require(cudaError_t status) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "%s\n", cudaGetErrorString(status));
  exit(1);
}

inline std::vector<void *> owned;

// The standard library's generators would take most of a benchmark's time.
inline uint32_t generator() {
  static uint64_t state = 7;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return state >> 32;
}

template <class T> T *upload(const std::vector<T> &host) {
  T *device;
  require(cudaMalloc(&device, host.size() * sizeof(T)));
  require(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  owned.push_back(device);
  return device;
}

template <class T> T *zeros(size_t n) { return upload(std::vector<T>(n)); }

inline float *random_floats(size_t n) {
  std::vector<float> host(n);
  for (float &x : host) x = (generator() >> 8) * 0x1p-24f - 0.5f;
  return upload(host);
}

inline int *random_ints(size_t n, unsigned below) {
  std::vector<int> host(n);
  for (int &x : host) x = generator() % below;
  return upload(host);
}

inline unsigned blocks(size_t n, unsigned threads = 256) { return (n + threads - 1) / threads; }

// Row starts for rows of 1 to 31 entries, with the total last.
inline std::vector<int> ragged_rows(int rows) {
  std::vector<int> starts(1);
  for (int row = 0; row < rows; row++) starts.push_back(starts.back() + 1 + generator() % 31);
  return starts;
}

// Short kernels finish faster than the host can launch them. Queued behind a delay, they show the device's time alone.
inline bool is_queued;

__global__ void delay(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}

// Prints the name, the median time of one launch in microseconds, and a checksum of the first launch's result.
template <class T, class Launch> void measure(const char *name, const T *result, size_t count, Launch launch) {
  launch();
  std::vector<uint32_t> words(count * sizeof(T) / 4);
  require(cudaMemcpy(words.data(), result, words.size() * 4, cudaMemcpyDeviceToHost));
  require(cudaGetLastError());
  uint64_t checksum = 0;
  for (uint32_t word : words) checksum = checksum * 1099511628211u + word;

  cudaEvent_t start, stop;
  cudaEventCreate(&start), cudaEventCreate(&stop);
  auto sample = [&](int launches) {
    float ms;
    if (is_queued) delay<<<1, 1>>>(launches * 16000ll);
    cudaEventRecord(start);
    for (int i = 0; i < launches; i++) launch();
    cudaEventRecord(stop);
    require(cudaEventSynchronize(stop));
    cudaEventElapsedTime(&ms, start, stop);
    return ms / launches;
  };
  float once = sample(1);
  std::vector<float> samples(once > 20 ? 1 : 7);
  for (float &ms : samples) ms = sample(std::clamp(int(4 / once), 1, 400));
  std::sort(samples.begin(), samples.end());
  printf("%s %.4f %016llx\n", name, 1000 * samples[samples.size() / 2], (unsigned long long)checksum);
  for (void *buffer : owned) cudaFree(buffer);
  owned.clear();
}
