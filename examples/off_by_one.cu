// A loop bound that is one too high. Natively the program prints the right answer and exits 0.
#include <cstdio>

__global__ void scale(float *values, float factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i <= n) values[i] = factor * i;
}

int main() {
    const int n = 1000;
    float *values, last;
    cudaMalloc(&values, n * sizeof(float));
    scale<<<(n + 255) / 256, 256>>>(values, 2.0f, n);
    cudaMemcpy(&last, values + n - 1, sizeof last, cudaMemcpyDeviceToHost);
    printf("%g\n", last);
    cudaFree(values);
}
