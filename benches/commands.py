#!/usr/bin/env python3
"""Time each command that reads a file, on inputs of each shape and on ten times as much. Needs no GPU.

Exits with 1 if time or memory grows far faster than the input.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

GROWTH = 10
MOST_GROWTH = 3 * GROWTH
HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def kernel(name: str, steps: int, step: Callable[[int], str]) -> str:
    return (
        f".visible .entry {name}(.param .u64 data, .param .u32 n)\n{{\n"
        f".reg .pred %p<{steps + 1}>;\n.reg .b32 %r<{steps + 2}>, %n;\n.reg .b64 %a<{steps + 1}>, %base;\n"
        "ld.param.u64 %base, [data];\nld.param.u32 %n, [n];\nmov.u32 %r0, %tid.x;\n"
        f"{''.join(map(step, range(steps)))}st.global.u32 [%base], %r{steps};\nret;\n}}\n"
    )


def load(i: int) -> str:
    return f"mad.wide.s32 %a{i}, %r{i}, 4, %base;\nld.global.u32 %r{i + 1}, [%a{i}];\n" + arithmetic(i) * 8


def arithmetic(i: int) -> str:
    return f"mad.lo.s32 %r{i + 1}, %r{i + 1}, %n, %r{i};\n"


def branch(i: int) -> str:
    return f"mov.u32 %r{i + 1}, %r{i};\nsetp.ge.s32 %p{i}, %r{i}, %n;\n@%p{i} bra L{i};\n{load(i)}L{i}:\n"


def loop(i: int) -> str:
    return f"L{i}:\n{load(i)}add.s32 %r{i}, %r{i}, 1;\nsetp.lt.s32 %p{i}, %r{i}, %n;\n@%p{i} bra L{i};\n"


def log(lines: int) -> str:
    finding, summary = (Path(__file__).parent.parent / "fixtures/logs/format-1.jsonl").read_text().splitlines()
    return "".join(json.dumps({**json.loads(finding), "line": line}) + "\n" for line in range(lines)) + summary + "\n"


PTX: dict[str, Callable[[int], str]] = {
    "many kernels": lambda scale: HEADER + "".join(kernel(f"k{i}", 12, load) for i in range(400 * scale)),
    "one straight kernel": lambda scale: HEADER + kernel("k", 290 * scale, load),
    "one kernel of branches": lambda scale: HEADER + kernel("k", 290 * scale, branch),
    "one kernel of loops": lambda scale: HEADER + kernel("k", 290 * scale, loop),
}
CASES = [
    *((command, shape, make) for command in ("inspect", "instrument") for shape, make in PTX.items()),
    *(
        (f"report --format {form}", "distinct findings", lambda scale: log(1000 * scale))
        for form in ("text", "json", "sarif", "junit", "html")
    ),
]


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    kibibytes: int


def cost(command: list[str]) -> Cost:
    """The fastest of three runs."""
    samples = []
    for _ in range(3):
        began = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        samples.append(Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss))
    return min(samples)


def main() -> bool:
    print(f"| command | input | MB | ms | {GROWTH} times the input: ms | MB/s | MiB |\n|---|---|{'---:|' * 5}")
    is_superlinear = False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        for command, shape, make in CASES:
            sizes, costs = [], []
            for scale in (1, GROWTH):
                sizes.append(path.write_text(make(scale)) / 1e6)
                costs.append(cost([sys.argv[1], *command.split(), str(path)]))
            small, large = costs
            figures = f"{sizes[0]:.1f} | {1000 * small.seconds:.0f} | {1000 * large.seconds:.0f}"
            print(f"| `{command}` | {shape} | {figures} | {sizes[1] / large.seconds:.0f} | {large.kibibytes >> 10} |")
            is_superlinear |= large.processor_seconds > MOST_GROWTH * small.processor_seconds
            is_superlinear |= large.kibibytes > MOST_GROWTH * small.kibibytes
    return is_superlinear


if __name__ == "__main__":
    sys.exit(main())
