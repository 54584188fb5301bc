"""Time training steps in processes that take turns.

A step that is bound by the host differs from one process to the next, and drifts with the machine's load.
"""

import itertools
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = [sys.executable, str(Path(__file__).resolve().with_name("training.py"))]
MODES = ["eager", "default", "reduce-overhead"]
# For each model: the steps before its loss is compared, the steps in a turn, and the turns.
MODELS = {"small": (4, 40, 8), "large": (1, 5, 4)}
WARM_UP = 5

# For each benchmark, its microseconds and the checksum of its result, such as a loss.
Results = dict[str, tuple[float, str]]


class Trainer:
    def __init__(self, tool: str, command: list[str], models: list[str]) -> None:
        # Idle compiler processes would compete for the cores.
        env = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([*command, *SCRIPT], stdin=pipe, stdout=pipe, text=True, env=env)
        self.tool, self.runs = tool, list(itertools.product(models, MODES))
        self.losses: dict[tuple[str, str], str] = {}

    def train(self, model: str, mode: str, steps: int) -> tuple[float, str]:
        assert self.process.stdin and self.process.stdout
        print(model, mode, steps, file=self.process.stdin, flush=True)
        microseconds, loss = self.process.stdout.readline().split() or sys.exit(f"training failed under {self.tool}")
        return float(microseconds), loss

    def warm_up(self) -> None:
        for model, mode in self.runs:
            self.losses[model, mode] = self.train(model, mode, MODELS[model][0])[1]
            self.train(model, mode, WARM_UP)

    def take_turn(self, model: str, mode: str) -> float:
        # The others have had the caches since its last turn.
        self.train(model, mode, 1)
        return self.train(model, mode, MODELS[model][1])[0]


def time_steps(tools: dict[str, list[str]], copies: int) -> dict[str, Results]:
    """The median of all turns. Only one copy of each tool trains the large model, which is steady."""
    models = [list(MODELS), *[["small"]] * (copies - 1)]
    trainers = [Trainer(name, command, own) for own in models for name, command in tools.items()]
    # Tuning decides how sums are rounded, so the first does that for all.
    trainers[0].warm_up()
    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(Trainer.warm_up, trainers[1:]))
    results: dict[str, Results] = {name: {} for name in tools}
    for model, mode in trainers[0].runs:
        able = [trainer for trainer in trainers if (model, mode) in trainer.runs]
        turns = [(trainer.tool, trainer.take_turn(model, mode)) for trainer in able * MODELS[model][2]]
        for name in tools:
            median = statistics.median(time for tool, time in turns if tool == name)
            losses = " ".join(sorted({trainer.losses[model, mode] for trainer in able if trainer.tool == name}))
            results[name][f"{model}-{mode}"] = (median, losses)
            print(f"{model}-{mode} {name}: {median:.0f} µs, loss {losses}", file=sys.stderr)
    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(lambda trainer: trainer.process.communicate(), trainers))
    if failed := {trainer.tool for trainer in trainers if trainer.process.returncode}:
        sys.exit(f"training failed under {failed}")
    return results


def time_one_step(command: list[str]) -> Results:
    """For compute-sanitizer, which is too slow for turns, and under which PyTorch's CUDA graphs fail."""
    runs = list(itertools.product(MODELS, MODES[:2]))
    orders = [f"{model} {mode} {steps}" for model, mode in runs for steps in (MODELS[model][0], 1)]
    output = subprocess.check_output([*command, *SCRIPT, *orders], stdin=subprocess.DEVNULL, text=True)
    rows = [line.split() for line in output.splitlines() if not line.startswith("=")]
    pairs = zip(runs, rows[::2], rows[1::2], strict=True)
    return {f"{model}-{mode}": (float(timed[0]), first[1]) for (model, mode), first, timed in pairs}
