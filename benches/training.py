#!/usr/bin/env python3
"""Train a transformer. For each order, `MODEL MODE STEPS [CORE...]`, print one step's microseconds and the loss."""

import argparse
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable

began = time.perf_counter()
import torch  # noqa: E402

# Layers, width and tokens in a batch. The small model's step is bound by the host, and the large one's by the GPU.
MODELS = {"small": (2, 512, 32 * 256), "large": (12, 768, 64 * 256)}


@functools.cache
def trainer(model_name: str, mode: str) -> Callable[[int], tuple[float, float]]:
    """A function that trains for some steps, and returns the last loss and the seconds of one step."""
    torch.manual_seed(0)
    layers, width, tokens = MODELS[model_name]
    layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    forward = model if mode == "eager" else torch.compile(model, mode=mode, dynamic=False)
    batch = torch.randn(tokens // 256, 256, width, device="cuda")

    def train(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(steps):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = (forward(batch) - batch.flip(2)).square().mean()
            loss.backward()
            optimiser.step()
        return loss.item(), (time.perf_counter() - start) / steps

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", metavar="MODE", help="instead, time the start and the first step, and print memory")
    parser.add_argument("orders", nargs="*", help="with none, each line of input is one")
    args = parser.parse_args()
    if mode := args.first:
        trainer("large", mode)(1)
        print(f"first-step-{mode}", 1e6 * (time.perf_counter() - began), "-")
        trainer("large", mode)(3)
        free, total = torch.cuda.mem_get_info()
        print(f"MiB-{mode}", (total - free) >> 20, "-")
        return
    for model, mode, steps, *cores in map(str.split, args.orders or sys.stdin):
        for thread in os.listdir("/proc/self/task") if cores else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), map(int, cores))
        loss, seconds = trainer(model, mode)(int(steps))
        print(1e6 * seconds, f"{loss:.5f}", flush=True)


if __name__ == "__main__":
    main()
