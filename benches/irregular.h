// Kernels whose addresses and branches depend on data, so that warps diverge and few accesses can be proved.
#pragma once
#include <utility>

#include "bench.h"

__global__ void neighbour_forces(float4 *force, const float4 *position, const int *counts, const int *neighbours, int n) {
  int i = GID;
  if (i >= n) return;
  float4 own = position[i], sum{};
  for (int k = 0; k < counts[i]; k++) {
    float4 other = position[neighbours[k * n + i]];
    float dx = own.x - other.x, dy = own.y - other.y, dz = own.z - other.z, r2 = dx * dx + dy * dy + dz * dz + 0.01f;
    if (r2 < 0.6f) sum.x += dx / r2, sum.y += dy / r2, sum.z += dz / r2;
  }
  force[i] = sum;
}

__global__ void warp_per_row(float *y, const int *starts, const int *columns, const float *values, const float *x, int rows) {
  int row = GID / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float sum = 0;
  for (int j = starts[row] + lane; j < starts[row + 1]; j += 32) sum += values[j] * x[columns[j]];
  for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
  if (lane == 0) y[row] = sum;
}

__global__ void embedding_bag(float *out, const float *table, const int *starts, const int *ids, int width) {
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0;
    for (int j = starts[blockIdx.x]; j < starts[blockIdx.x + 1]; j++) sum += table[ids[j] * width + column];
    out[blockIdx.x * width + column] = sum;
  }
}

__global__ void hash_probe(int *found, const int *slots, const int *payloads, const int *keys, int n, unsigned size) {
  int i = GID;
  if (i >= n) return;
  int key = keys[i], result = -1;
  for (unsigned at = key * 2654435761u % size, tries = 0; tries < 64 && slots[at] % 4; at = (at + 1) % size, tries++)
    if (slots[at] % 16 == key % 16) {
      result = payloads[at];
      break;
    }
  found[i] = result + keys[n - 1 - i];
}

__global__ void tree_walk(int *out, const int2 *children, const float *weights, const float *queries, int n) {
  int i = GID, stack[32], depth = 0, visited = 0;
  if (i >= n) return;
  for (stack[depth++] = 0; depth;) {
    int node = stack[--depth];
    int2 below = children[node];
    visited++;
    if (below.x && weights[below.x] < queries[i] + 0.1f) stack[depth++] = below.x;
    if (below.y && weights[below.y] > queries[i] - 0.1f) stack[depth++] = below.y;
  }
  out[i] = visited;
}

__global__ void warp_image(float *out, const float *in, const float2 *flow, int side) {
  int x = GID, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= side || y >= side) return;
  float u = x + 9 * flow[y * side + x].x, v = y + 9 * flow[y * side + x].y, value = 0;
  if (u >= 0 && v >= 0 && u < side - 1 && v < side - 1) {
    const float *at = in + int(v) * side + int(u);
    float a = u - int(u), b = v - int(v);
    value = (at[0] * (1 - a) + at[1] * a) * (1 - b) + (at[side] * (1 - a) + at[side + 1] * a) * b;
  }
  out[y * side + x] = value;
}

__global__ void merge_rows(int *common, const int *starts, const int *sorted, const int *partner, int rows) {
  int row = GID, count = 0;
  if (row >= rows) return;
  int a = starts[row], a_end = starts[row + 1], b = starts[partner[row]], b_end = starts[partner[row] + 1];
  while (a < a_end && b < b_end) {
    if (sorted[a] == sorted[b]) count++, a++, b++;
    else if (sorted[a] < sorted[b]) a++;
    else b++;
  }
  common[row] = count;
}

__global__ void sort_rows(int *out, const int *starts, const int *in, int rows) {
  int row = GID, own[32];
  if (row >= rows) return;
  int first = starts[row], count = starts[row + 1] - first;
  for (int i = 0; i < count; i++) {
    int value = in[first + i], j = i;
    for (; j > 0 && own[j - 1] > value; j--) own[j] = own[j - 1];
    own[j] = value;
  }
  for (int i = 0; i < count; i++) out[first + i] = own[i];
}

__global__ void substitute(unsigned *out, const unsigned *in, const unsigned *table, int n) {
  __shared__ unsigned box[1024];
  for (int i = threadIdx.x; i < 1024; i += blockDim.x) box[i] = table[i];
  __syncthreads();
  int i = GID;
  if (i >= n) return;
  unsigned state = in[i];
  for (int round = 0; round < 8; round++) state = box[box[state % 1024] % 1000 + round] * 31 ^ state >> 3;
  out[i] = state;
}

__global__ void scatter_add(int *totals, const int2 *edges, const int *weights, int n) {
  for (int i = GID; i < n; i += gridDim.x * blockDim.x)
    if (weights[edges[i].x] > 30) atomicAdd(&totals[edges[i].y], weights[edges[i].x]);
}

__global__ void padded_rows(float *y, const int *columns, const float *values, const float *x, int rows, int width) {
  int row = GID;
  if (row >= rows) return;
  float sum = 0;
  for (int k = 0; k < width; k++)
    if (int column = columns[k * rows + row]; column >= 0) sum += values[k * rows + row] * x[column];
  y[row] = sum;
}

__global__ void relax_edges(int *next, const int *reached, const int *starts, const int *edges, const int *weights, int nodes) {
  int node = GID;
  if (node >= nodes) return;
  for (int e = starts[node]; e < starts[node + 1]; e++) atomicMax(&next[edges[e]], reached[node] + weights[e]);
}

__global__ void sparse_by_dense(float *out, const int *starts, const int *columns, const float *values, const float *dense,
                                int rows, int width) {
  int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  float sum = 0;
  for (int j = starts[row]; j < starts[row + 1]; j++) sum += values[j] * dense[(size_t)columns[j] * width + threadIdx.x];
  out[(size_t)row * width + threadIdx.x] = sum;
}

__global__ void find_roots(int *roots, const int *parents, int n) {
  int i = GID, at = i;
  if (i >= n) return;
  while (parents[at] != at) at = parents[at];
  roots[i] = at;
}

struct Item {
  const Item *next;
  float value;
};

__global__ void sum_lists(float *out, const Item *const *heads, int n) {
  int i = GID;
  if (i >= n) return;
  float sum = 0;
  for (const Item *at = heads[i]; at; at = at->next) sum += at->value;
  out[i] = sum;
}

inline void measure_irregular(int n, int side) {
  const int rows = n / 16;
  const std::vector<int> ragged = ragged_rows(rows);
  const int entries = ragged.back();
  int *starts, *index, *counts, *other;
  float *out, *a, *b;

  out = zeros<float>(4 * rows), a = random_floats(4 * rows), counts = random_ints(rows, 24), index = random_ints(24 * rows, rows);
  measure("neighbour-forces", out, 4 * rows, [&] { neighbour_forces<<<blocks(rows), 256>>>((float4 *)out, (float4 *)a, counts, index, rows); });
  starts = upload(ragged), out = zeros<float>(rows), index = random_ints(entries, rows), a = random_floats(entries), b = random_floats(rows);
  measure("warp-per-row", out, rows, [&] { warp_per_row<<<blocks(rows, 8), 256>>>(out, starts, index, a, b, rows); });
  starts = upload(ragged), out = zeros<float>(rows / 16 * 96), index = random_ints(entries, 5000), a = random_floats(5000 * 96);
  measure("embedding-bag", out, rows / 16 * 96, [&] { embedding_bag<<<rows / 16, 64>>>(out, a, starts, index, 96); });
  counts = zeros<int>(n / 4), starts = random_ints(rows, 1 << 20), other = random_ints(rows, 99), index = random_ints(n / 4, 1 << 30);
  measure("hash-probe", counts, n / 4, [&] { hash_probe<<<blocks(n / 4), 256>>>(counts, starts, other, index, n / 4, rows); });

  std::vector<int2> heap(4095);
  for (int node = 0; node < 2047; node++) heap[node] = {2 * node + 1, 2 * node + 2};
  int2 *children = upload(heap);
  counts = zeros<int>(rows), a = random_floats(heap.size()), b = random_floats(rows);
  measure("tree-walk", counts, rows, [&] { tree_walk<<<blocks(rows), 256>>>(counts, children, a, b, rows); });

  const size_t area = (size_t)side * side;
  out = zeros<float>(area), a = random_floats(area), b = random_floats(2 * area);
  measure("image-warp", out, area, [&] { warp_image<<<dim3(blocks(side, 32), blocks(side, 8)), dim3(32, 8)>>>(out, a, (float2 *)b, side); });
  starts = upload(ragged), counts = zeros<int>(rows), index = random_ints(entries, 20), other = random_ints(rows, rows);
  measure("merge-rows", counts, rows, [&] { merge_rows<<<blocks(rows), 256>>>(counts, starts, index, other, rows); });
  starts = upload(ragged), counts = zeros<int>(entries), index = random_ints(entries, 1000);
  measure("sort-rows", counts, entries, [&] { sort_rows<<<blocks(rows), 256>>>(counts, starts, index, rows); });
  counts = zeros<int>(n), index = random_ints(n, 1 << 30), other = random_ints(1024, 1 << 30);
  measure("substitution", counts, n, [&] { substitute<<<blocks(n), 256>>>((unsigned *)counts, (unsigned *)index, (unsigned *)other, n); });
  counts = zeros<int>(rows), index = random_ints(n, rows), other = random_ints(rows, 99);
  measure("scatter-add", counts, rows, [&] { scatter_add<<<1024, 256>>>(counts, (int2 *)index, other, n / 2); });

  out = zeros<float>(rows), index = random_ints(16 * rows, rows), a = random_floats(16 * rows), b = random_floats(rows);
  measure("padded-rows", out, rows, [&] { padded_rows<<<blocks(rows), 256>>>(out, index, a, b, rows, 16); });
  starts = upload(ragged), counts = zeros<int>(rows), index = random_ints(entries, rows), other = random_ints(entries, 99);
  measure("relax-edges", counts, rows, [&] { relax_edges<<<blocks(rows), 256>>>(counts, other, starts, index, other, rows); });
  const int few = rows / 8;
  starts = upload(ragged), out = zeros<float>(32 * few), index = random_ints(entries, few), a = random_floats(entries), b = random_floats(32 * few);
  measure("sparse-by-dense", out, 32 * few, [&] { sparse_by_dense<<<blocks(few, 4), dim3(32, 4)>>>(out, starts, index, a, b, few, 32); });
  std::vector<int> forest(n / 4);
  for (int node = 1; node < n / 4; node++) forest[node] = generator() % node;
  counts = zeros<int>(n / 4), index = upload(forest);
  measure("find-roots", counts, n / 4, [&] { find_roots<<<blocks(n / 4), 256>>>(counts, index, n / 4); });

  std::vector<Item> items(4 * rows);
  std::vector<const Item *> firsts(rows);
  Item *pool = zeros<Item>(items.size());
  for (size_t i = 0; i < items.size(); i++) items[i] = {std::exchange(firsts[generator() % rows], pool + i), float(i % 7)};
  cudaMemcpy(pool, items.data(), items.size() * sizeof(Item), cudaMemcpyHostToDevice);
  const Item **heads = upload(firsts);
  out = zeros<float>(rows);
  measure("linked-lists", out, rows, [&] { sum_lists<<<blocks(rows), 256>>>(out, heads, rows); });
}
