// Kernel time. Run as `kernels large`, `kernels small`, or `kernels unqueued`, which is small with the host's time.
#include <cstring>
#include <numeric>

#include "bench.h"
#include "irregular.h"

__global__ void triad(float *a, const float *b, const float *c, int n) {
  int i = GID;
  if (i < n) a[i] = b[i] + 3 * c[i];
}

__global__ void strided_scale(float4 *out, const float4 *in, size_t n) {
  for (size_t i = GID; i < n; i += (size_t)gridDim.x * blockDim.x) {
    float4 v = in[i];
    out[i] = {2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w};
  }
}

__global__ void stencil(float *out, const float *in, int n) {
  int x = GID, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= n - 1 || y >= n - 1) return;
  float sum = 0;
  for (int dy = -1; dy <= 1; dy++)
    for (int dx = -1; dx <= 1; dx++) sum += in[(y + dy) * n + x + dx];
  out[y * n + x] = sum * 0.11f - in[y * n + x];
}

__global__ void matmul_naive(float *c, const float *a, const float *b, int n) {
  int col = GID, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (row >= n || col >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + col];
  c[row * n + col] = sum;
}

__global__ void matmul_tiled(float *c, const float *a, const float *b, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, col = blockIdx.x * 16 + x, row = blockIdx.y * 16 + y;
  float sum = 0;
  for (int tile = 0; tile < n; tile += 16) {
    left[y][x] = row < n && tile + x < n ? a[row * n + tile + x] : 0;
    right[y][x] = col < n && tile + y < n ? b[(tile + y) * n + col] : 0;
    __syncthreads();
    for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  if (row < n && col < n) c[row * n + col] = sum;
}

__global__ void matvec(float *y, const float *a, const float *x, int n) {
  int row = GID;
  if (row >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[k * n + row] * x[k];
  y[row] = sum;
}

__global__ void transpose(float *out, const float *in, int n) {
  __shared__ float tile[32][33];
  int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
  for (int j = 0; j < 32; j += 8)
    if (x < n && y + j < n) tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * n + x];
  __syncthreads();
  x = blockIdx.y * 32 + threadIdx.x, y = blockIdx.x * 32 + threadIdx.y;
  for (int j = 0; j < 32; j += 8)
    if (x < n && y + j < n) out[(y + j) * n + x] = tile[threadIdx.x][threadIdx.y + j];
}

__global__ void reduce(float *sums, const float *in, int n) {
  extern __shared__ float partial[];
  int t = threadIdx.x, i = GID;
  partial[t] = i < n ? in[i] : 0;
  __syncthreads();
  for (int step = blockDim.x / 2; step > 0; step /= 2) {
    if (t < step) partial[t] += partial[t + step];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

__global__ void scan(int *out, const int *in, int n) {
  extern __shared__ int running[];
  int t = threadIdx.x, i = GID;
  running[t] = i < n ? in[i] : 0;
  for (int step = 1; step < blockDim.x; step *= 2) {
    __syncthreads();
    int earlier = t >= step ? running[t - step] : 0;
    __syncthreads();
    running[t] += earlier;
  }
  if (i < n) out[i] = running[t];
}

__global__ void row_norm(float *out, const float *in, int width) {
  __shared__ float total[8];
  const float *row = in + (size_t)blockIdx.x * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += 256) sum += row[i] * row[i];
  for (int lane = 16; lane; lane /= 2) sum += __shfl_xor_sync(~0u, sum, lane);
  if (threadIdx.x % 32 == 0) total[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (float part : total) sum += part;
  for (int i = threadIdx.x; i < width; i += 256) out[(size_t)blockIdx.x * width + i] = row[i] * rsqrtf(sum);
}

__global__ void histogram(int *bins, const int *keys, int n) {
  __shared__ int own[256];
  own[threadIdx.x] = 0;
  __syncthreads();
  for (int i = GID; i < n; i += gridDim.x * blockDim.x) atomicAdd(&own[keys[i]], 1);
  __syncthreads();
  atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}

__global__ void sparse_product(float *y, const int *starts, const int *columns, const float *values, const float *x,
                               int rows) {
  int row = GID;
  if (row >= rows) return;
  float sum = 0;
  for (int j = starts[row]; j < starts[row + 1]; j++) sum += values[j] * x[columns[j]];
  y[row] = sum;
}

__global__ void gather(float *out, const float *in, const int *index, int n) {
  int i = GID;
  if (i < n) out[i] = in[index[i]];
}

__global__ void graph_walk(int *next, const int *starts, const int *edges, const int *level, int nodes) {
  int node = GID;
  if (node >= nodes || level[node] != 0) return;
  for (int e = starts[node]; e < starts[node + 1]; e++)
    if (level[edges[e]] > 0) next[edges[e]] = 1;
}

__global__ void binary_search(int *out, const int *sorted, const int *keys, int n) {
  int i = GID, low = 0, high = n;
  if (i >= n) return;
  for (int key = keys[i]; low < high;) {
    int middle = (low + high) / 2;
    if (sorted[middle] < key) low = middle + 1;
    else high = middle;
  }
  out[i] = low;
}

struct Link {
  const Link *next;
  int value;
};

__global__ void chase(int *out, const Link *links, int n, int hops) {
  int i = GID, sum = 0;
  if (i >= n) return;
  for (const Link *at = links + i; hops--; at = at->next) sum += at->value;
  out[i] = sum;
}

__global__ void batched_axpy(float *out, float *const *rows, int width) {
  const float *row = rows[blockIdx.y];
  int i = GID;
  if (i < width) out[blockIdx.y * width + i] = 2 * row[i] + 1;
}

__constant__ float taps[16];

__global__ void resample(float *out, const float *in, const int *start, int n) {
  int i = GID;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < 16; k++) sum += taps[k] * in[start[i] + k];
  out[i] = sum;
}

int main(int argc, char **argv) {
  const bool large = argc < 2 || !strcmp(argv[1], "large");
  is_queued = large || !strcmp(argv[1], "small");
  const int n = large ? 20'000'003 : 100'003, side = large ? 4099 : 259, inner = large ? 1030 : 130, rows = n / 16;
  const size_t area = (size_t)side * side;
  const dim3 tile(16, 16);
  auto tiles = [](int length, int width) { return dim3(blocks(length, width), blocks(length, width)); };
  float *out, *a, *b;
  int *counts, *index;

  out = zeros<float>(n), a = random_floats(n), b = random_floats(n);
  measure("triad", out, n, [&] { triad<<<blocks(n), 256>>>(out, a, b, n); });
  out = zeros<float>(n), a = random_floats(n);
  measure("grid-stride", out, n, [&] { strided_scale<<<1024, 256>>>((float4 *)out, (float4 *)a, n / 4); });
  out = zeros<float>(area), a = random_floats(area);
  measure("stencil", out, area, [&] { stencil<<<tiles(side, 16), tile>>>(out, a, side); });
  out = zeros<float>(inner * inner), a = random_floats(inner * inner), b = random_floats(inner * inner);
  measure("matmul-naive", out, inner * inner, [&] { matmul_naive<<<tiles(inner, 16), tile>>>(out, a, b, inner); });
  out = zeros<float>(inner * inner), a = random_floats(inner * inner), b = random_floats(inner * inner);
  measure("matmul-tiled", out, inner * inner, [&] { matmul_tiled<<<tiles(inner, 16), tile>>>(out, a, b, inner); });
  out = zeros<float>(side), a = random_floats(area), b = random_floats(side);
  measure("matvec", out, side, [&] { matvec<<<blocks(side, 64), 64>>>(out, a, b, side); });
  out = zeros<float>(area), a = random_floats(area);
  measure("transpose", out, area, [&] { transpose<<<tiles(side, 32), dim3(32, 8)>>>(out, a, side); });
  out = zeros<float>(blocks(n)), a = random_floats(n);
  measure("reduction", out, blocks(n), [&] { reduce<<<blocks(n), 256, 1024>>>(out, a, n); });
  counts = zeros<int>(n), index = random_ints(n, 100);
  measure("scan", counts, n, [&] { scan<<<blocks(n), 256, 1024>>>(counts, index, n); });
  out = zeros<float>(area), a = random_floats(area);
  measure("row-norm", out, area, [&] { row_norm<<<side, 256>>>(out, a, side); });
  counts = zeros<int>(256), index = random_ints(n, 256);
  measure("histogram", counts, 256, [&] { histogram<<<1024, 256>>>(counts, index, n); });

  std::vector<int> ragged = ragged_rows(rows);
  int *starts = upload(ragged);
  out = zeros<float>(rows), index = random_ints(ragged.back(), rows), a = random_floats(ragged.back());
  b = random_floats(rows);
  measure("sparse-product", out, rows, [&] { sparse_product<<<blocks(rows), 256>>>(out, starts, index, a, b, rows); });
  out = zeros<float>(n), a = random_floats(n), index = random_ints(n, n);
  measure("gather", out, n, [&] { gather<<<blocks(n), 256>>>(out, a, index, n); });
  starts = upload(ragged), counts = zeros<int>(rows), index = random_ints(ragged.back(), rows);
  int *level = random_ints(rows, 3);
  measure("graph-walk", counts, rows, [&] { graph_walk<<<blocks(rows), 256>>>(counts, starts, index, level, rows); });
  starts = upload(ragged), counts = zeros<int>(rows), index = random_ints(rows, ragged.back());
  measure("binary-search", counts, rows, [&] { binary_search<<<blocks(rows), 256>>>(counts, starts, index, rows); });

  std::vector<Link> list(rows);
  Link *links = zeros<Link>(rows);
  for (Link &link : list) link = {links + generator() % rows, int(generator() % 100)};
  cudaMemcpy(links, list.data(), rows * sizeof(Link), cudaMemcpyHostToDevice);
  counts = zeros<int>(rows);
  measure("pointer-chase", counts, rows, [&] { chase<<<blocks(rows), 256>>>(counts, links, rows, 32); });

  const int width = n / 200;
  std::vector<float *> table(200);
  for (float *&row : table) row = random_floats(width);
  float **pointers = upload(table);
  out = zeros<float>(200 * width);
  measure("pointer-table", out, 200 * width, [&] { batched_axpy<<<dim3(blocks(width), 200), 256>>>(out, pointers, width); });

  std::vector<int> positions(n);
  for (int i = 0; i < n; i++) positions[i] = i / 3 * 2;
  out = zeros<float>(n), a = random_floats(n), index = upload(positions);
  cudaMemcpyToSymbol(taps, a, sizeof taps, 0, cudaMemcpyDeviceToDevice);
  measure("resample", out, n, [&] { resample<<<blocks(n), 256>>>(out, a, index, n); });
  measure_irregular(n, side);
}
