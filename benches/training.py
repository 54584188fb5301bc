#!/usr/bin/env python3
"""Time a transformer's training step in each mode, and print its microseconds and its loss."""

import argparse
import itertools
import time
from collections.abc import Callable

began = time.perf_counter()
import torch  # noqa: E402

# Layers, width and tokens in a batch. The small model's step is bound by the host, and the large one's by the GPU.
MODELS = {"small": (2, 512, 32 * 256), "large": (12, 768, 64 * 256)}
MODES = ["eager", "default", "reduce-overhead"]


def trainer(model_name: str, mode: str) -> Callable[[int], tuple[float, float]]:
    """A function that trains for some steps, and returns the last loss and the seconds of one step."""
    torch.manual_seed(0)
    layers, width, tokens = MODELS[model_name]
    layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    forward = model if mode == "eager" else torch.compile(model, mode=mode)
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
    parser.add_argument("--rounds", type=int, default=20, help="the best of this many is printed")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    rounds, most_memory = args.rounds, 0
    for mode, model in itertools.product(args.modes, MODELS):
        train = trainer(model, mode)
        loss, _ = train(1)
        if not most_memory:
            print("first-step", 1e6 * (time.perf_counter() - began), "-")
        loss, _ = train(3) if model == "small" else (loss, 0)
        steps = min(rounds, 10 if model == "small" else 2)
        print(f"{model}-{mode}", 1e6 * min(train(steps)[1] for _ in range(rounds)), f"{loss:.5f}")
        free, total = torch.cuda.mem_get_info()
        most_memory = max(most_memory, total - free)
    print("peak-MiB", most_memory >> 20, "-")


if __name__ == "__main__":
    main()
