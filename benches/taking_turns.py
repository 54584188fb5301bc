"""Time training steps in processes that take turns.

A step that is bound by the host differs by a tenth from one process to the next, and drifts with the machine's load.
"""

import itertools
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = [sys.executable, str(Path(__file__).resolve().with_name("training.py"))]
MODES = ["eager", "default", "reduce-overhead"]
# For each model: the steps before its loss is compared, the steps in a turn, and the turns.
MODELS = {"small": (4, 40, 8), "large": (1, 3, 3)}
# Enough for the first launches of each kernel to be over, which cuguard follows with a look at the red zones.
WARM_UP = 36


class Trainer:
    def __init__(self, tool: str, command: list[str], models: list[str], is_slow: bool) -> None:
        self.tool, self.is_slow = tool, is_slow
        self.process = subprocess.Popen([*command, *SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        # PyTorch's CUDA graphs fail under compute-sanitizer.
        self.runs = list(itertools.product(models, MODES[:2] if is_slow else MODES))
        self.losses: dict[tuple[str, str], str] = {}

    def train(self, model: str, mode: str, steps: int) -> tuple[float, str]:
        assert self.process.stdin and self.process.stdout
        print(model, mode, steps, file=self.process.stdin, flush=True)
        answer = next((line for line in self.process.stdout if not line.startswith("=")), None)
        microseconds, loss = answer.split() if answer else sys.exit(f"training ended early under {self.tool}")
        return float(microseconds), loss

    def warm_up(self) -> None:
        for model, mode in self.runs:
            self.losses[model, mode] = self.train(model, mode, MODELS[model][0])[1]
            self.train(model, mode, WARM_UP if model == "small" and not self.is_slow else 2)

    def take_turn(self, model: str, mode: str) -> float:
        if self.is_slow:
            return self.train(model, mode, 1)[0]
        # The others have had the caches since its last turn.
        self.train(model, mode, 1)
        return self.train(model, mode, MODELS[model][1])[0]


def time_steps(tools: dict[str, list[str]], copies: int, slow: str) -> dict[str, dict[str, tuple[float, str]]]:
    """For each tool, model and mode: the median microseconds of all turns, and the losses. `slow` gets one turn."""
    trainers = [Trainer(name, command, list(MODELS), name == slow) for name, command in tools.items()]
    # The large model's step is steady, and takes much memory.
    trainers += [
        Trainer(name, tools[name], ["small"], False) for _ in range(1, copies) for name in tools if name != slow
    ]
    # Tuning decides how sums are rounded, so the first does that for all.
    trainers[0].warm_up()
    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(Trainer.warm_up, trainers[1:]))
    results: dict[str, dict[str, tuple[float, str]]] = {name: {} for name in tools}
    for model, mode in trainers[0].runs:
        able = [trainer for trainer in trainers if (model, mode) in trainer.runs]
        turns: dict[str, list[float]] = {trainer.tool: [] for trainer in able}
        for turn, trainer in itertools.product(range(MODELS[model][2]), able):
            if turn == 0 or not trainer.is_slow:
                turns[trainer.tool].append(trainer.take_turn(model, mode))
        for name, times in turns.items():
            losses = {trainer.losses[model, mode] for trainer in able if trainer.tool == name}
            results[name][f"{model}-{mode}"] = (statistics.median(times), " ".join(sorted(losses)))
    for trainer in trainers:
        trainer.process.communicate()
        if trainer.process.returncode:
            sys.exit(f"training exited with {trainer.process.returncode} under {trainer.tool}")
    return results
