#!/usr/bin/env python3
"""Time four Triton kernels, and print each one's microseconds and checksum. Given a name, run it without a mask."""

# mypy: allow-untyped-decorators

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def softmax(out: tl.tensor, rows: tl.tensor, n: tl.tensor, MASKED: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + columns
    values = tl.load(rows + at, mask=columns < n, other=-1e30) if MASKED else tl.load(rows + at)
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=columns < n)


@triton.jit
def layer_norm(
    out: tl.tensor, rows: tl.tensor, gains: tl.tensor, n: tl.tensor, MASKED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    values = tl.load(rows + at, mask=inside, other=0.0)
    centred = tl.where(inside, values - tl.sum(values, 0) / n, 0.0)
    gain = tl.load(gains + columns, mask=inside) if MASKED else tl.load(gains + columns)
    tl.store(out + at, centred * tl.rsqrt(tl.sum(centred * centred, 0) / n + 1e-5) * gain, mask=inside)


@triton.jit
def product(
    c: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    n: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    left, right, total = a + i * n + across, b + down * n + j, tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(0, tl.cdiv(n, DEPTH)):
        rest = n - step * DEPTH
        tile = tl.load(left, mask=(i < n) & (across < rest), other=0.0) if MASKED else tl.load(left)
        total = tl.dot(tile, tl.load(right, mask=(down < rest) & (j < n), other=0.0), total)
        left, right = left + DEPTH, right + DEPTH * n
    tl.store(c + i * n + j, total.to(tl.float16), mask=(i < n) & (j < n))


@triton.jit
def attention(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    n: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(1) * n * WIDTH + tl.arange(0, WIDTH)[None, :]
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    queries = tl.load(q + head + i * WIDTH, mask=i < n, other=0.0)
    peak, norm = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        at, inside = head + j[:, None] * WIDTH, j[:, None] < n
        keys = tl.load(k + at, mask=inside, other=0.0) if MASKED else tl.load(k + at)
        scores = tl.where(j[None, :] < n, tl.dot(queries, tl.trans(keys)), -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        norm, peak = norm * decay + tl.sum(weights, 1), higher
        total = total * decay[:, None] + tl.dot(weights.to(tl.float16), tl.load(v + at, mask=inside, other=0.0))
    tl.store(out + head + i * WIDTH, (total / norm[:, None]).to(tl.float16), mask=i < n)


def main() -> None:
    torch.manual_seed(0)
    rows, normed = torch.randn(2, 8192, 3000, device="cuda").unbind()
    rows, normed, gains = rows.clone(), normed.clone(), torch.randn(3000, device="cuda")
    a, b, c = (torch.randn(4000, 4000, device="cuda", dtype=torch.half) for _ in range(3))
    q, k, v, mixed = (torch.randn(32, 2000, 64, device="cuda", dtype=torch.half) for _ in range(4))
    masked = len(sys.argv) < 2
    launches = {
        "softmax": (normed, lambda: softmax[(8192,)](normed, rows, 3000, masked, 4096)),
        "layer_norm": (normed, lambda: layer_norm[(8192,)](normed, rows, gains, 3000, masked, 4096)),
        "product": (c, lambda: product[(32, 32)](c, a, b, 4000, masked, 128, 64, num_warps=8)),
        "attention": (mixed, lambda: attention[(32, 32)](mixed, q, k, v, 2000, masked, 64, 64)),
    }
    for name in sys.argv[1:] or launches:
        result, launch = launches[name]
        milliseconds = triton.testing.do_bench(launch, warmup=5, rep=20, return_mode="median")
        print(name, 1000 * milliseconds, result.double().sum().item())


if __name__ == "__main__":
    main()
