#!/usr/bin/env python3
"""Time a small transformer's training step. Run it native and under a checker, and compare what it prints."""

import argparse
import time

began = time.perf_counter()
import torch  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "default", "reduce-overhead"], help="eager, or a torch.compile mode")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    forward = model if args.mode == "eager" else torch.compile(model, mode=args.mode)
    batch = torch.randn(32, 256, 512, device="cuda")

    def train(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(steps):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = (forward(batch) - batch.flip(2)).square().mean()
            loss.backward()
            optimiser.step()
        return loss.item(), (time.perf_counter() - start) / steps

    train(1)
    first = time.perf_counter() - began
    loss, _ = train(4)
    step = min(train(args.steps)[1] for _ in range(7))
    free, total = torch.cuda.mem_get_info()
    print(
        f"{args.mode}: first step {first:.2f} s, step {1000 * step:.3f} ms, loss {loss:.6f}, {(total - free) >> 20} MiB"
    )


if __name__ == "__main__":
    main()
