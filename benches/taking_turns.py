"""Time training steps in processes that take turns.

A step that is bound by the host differs from one process to the next, and with the load on its cores. So turns are
short, and each is compared with the native one before it, on the same two cores.
"""

import itertools
import operator
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = [sys.executable, str(Path(__file__).resolve().with_name("training.py"))]
MODES = ["eager", "default", "reduce-overhead"]
# For each model: the steps before its loss is compared, the steps in a turn, and the turns.
MODELS = {"small": (4, 25, 14), "large": (1, 5, 4)}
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

    def train(self, model: str, mode: str, steps: int, cores: Sequence[int] = ()) -> tuple[float, str]:
        assert self.process.stdin and self.process.stdout
        print(model, mode, steps, *cores, file=self.process.stdin, flush=True)
        microseconds, loss = self.process.stdout.readline().split() or sys.exit(f"training failed under {self.tool}")
        return float(microseconds), loss

    def warm_up(self) -> None:
        for model, mode in self.runs:
            self.losses[model, mode] = self.train(model, mode, MODELS[model][0])[1]
            self.train(model, mode, WARM_UP)

    def take_turn(self, model: str, mode: str, cores: Sequence[int]) -> float:
        # The others have had the caches since its last turn.
        self.train(model, mode, 2, cores)
        return self.train(model, mode, MODELS[model][1])[0]


def time_steps(tools: dict[str, list[str]], copies: int) -> dict[str, Results]:
    """The first tool's median time, multiplied by each one's median ratio to it."""
    # One copy of each tool is enough for the large model, which is steady.
    models = [list(MODELS), *[["small"]] * (copies - 1)]
    trainers = [Trainer(name, command, own) for own in models for name, command in tools.items()]
    # Tuning decides how sums are rounded, so the first does that for all.
    trainers[0].warm_up()
    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(Trainer.warm_up, trainers[1:]))
    results: dict[str, Results] = {name: {} for name in tools}
    pairs_of_cores = itertools.pairwise(itertools.cycle(os.sched_getaffinity(0)))
    for model, mode in trainers[0].runs:
        able = [trainer for trainer in trainers if (model, mode) in trainer.runs]
        times: dict[str, list[float]] = {name: [] for name in tools}
        for cores in itertools.islice(pairs_of_cores, MODELS[model][2]):
            for trainer in able:
                times[trainer.tool].append(trainer.take_turn(model, mode, cores))
        base = times[trainers[0].tool]
        for name in tools:
            ratios = list(map(operator.truediv, times[name], base))
            low, ratio, high = statistics.quantiles(ratios)
            median = statistics.median(base) * ratio
            losses = " ".join(sorted({trainer.losses[model, mode] for trainer in able if trainer.tool == name}))
            results[name][f"{model}-{mode}"] = (median, losses)
            spread = f"{ratio:.3f}x (quartiles {low:.3f} and {high:.3f})"
            print(f"{model}-{mode} {name}: {median:.0f} µs, {spread}, loss {losses}", file=sys.stderr)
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
