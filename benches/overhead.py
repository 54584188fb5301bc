#!/usr/bin/env python3
"""Time the benchmarks native, under cuguard and under compute-sanitizer. Needs a GPU, nvcc and PyTorch."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import taking_turns
from commands import cost
from taking_turns import Results

HERE = Path(__file__).resolve().parent
SANITIZER = "compute-sanitizer"


def run(command: list[str], env: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}\n{' '.join(command)} exited with {result.returncode}")
    return result.stdout


def measure(command: list[str]) -> Results:
    rows = [line.split() for line in run(command).splitlines() if not line.startswith("=")]
    return {name: (float(time), checksum) for name, time, checksum in rows}


def best_of_rounds(commands: dict[str, list[str]], rounds: int) -> dict[str, Results]:
    """Rounds alternate between the tools, since the cost of a launch differs from one process to the next."""
    best = {tool: measure(command) for tool, command in commands.items()}
    for _ in range(rounds - 1):
        for tool in commands.keys() - {SANITIZER}:
            best[tool] = {name: min(result, best[tool][name]) for name, result in measure(commands[tool]).items()}
    return best


def table(title: str, results: dict[str, Results], cell: Callable[[float, float], str]) -> None:
    native, *others = results.values()
    print(f"\n| {title} | native (µs) | {' | '.join(list(results)[1:])} |\n|---|{'---:|' * len(results)}")
    for name, (base, _) in native.items():
        cells = (cell(other[name][0], base) if name in other else "not run" for other in others)
        print(f"| {name} | {base:.2f} | {' | '.join(cells)} |")


def ratios(title: str, results: dict[str, Results], has_mean: bool = True) -> bool:
    """Prints the table, and says whether every result equals the native one."""
    table(title, results, lambda own, base: f"{own / base:.2f}x")
    native, *others = results.values()
    if has_mean:
        means = [statistics.geometric_mean(other[name][0] / native[name][0] for name in native) for other in others]
        print(f"| **geometric mean** | | {' | '.join(f'**{mean:.2f}x**' for mean in means)} |")
    wrong = [(tool, name) for tool, own in results.items() for name in own if own[name][1] != native[name][1]]
    print(f"\nresults that differ from native: {wrong or 'none'}")
    return not wrong


def host(commands: dict[str, list[str]], rounds: int) -> None:
    calls = {name: [*command, "400" if name == SANITIZER else "20000"] for name, command in commands.items()}
    results = best_of_rounds(calls, rounds)
    table("one call", results, lambda own, base: f"{own - base:+.2f} µs ({own / base:.2f}x)")


def start_up(tools: dict[str, list[str]], program: str, folder: Path, rounds: int) -> None:
    """Rounds alternate between the tools, since a driver's start-up time drifts."""
    seconds: dict[tuple[str, str], list[float]] = {}
    for attempt in range(rounds):
        for name, tool in tools.items():
            cache = str(folder / f"cache-{attempt}-{len(seconds)}-{name.replace(' ', '')}")
            for state in ("cold cache", "warm cache"):
                began = time.perf_counter()
                run([*tool, program, "0"], {**os.environ, "XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache})
                seconds.setdefault((name, state), []).append(time.perf_counter() - began)
    results: dict[str, Results] = {name: {} for name in tools}
    for (name, state), samples in seconds.items():
        results[name][state] = (1e6 * min(samples), "")
    table("start-up", results, lambda own, base: f"{(own - base) / 1000:+.0f} ms")


def rewriting(cuguard: str, folder: Path) -> None:
    """On copies of the benchmark's kernels, which are dense with accesses, and on Thrust's and CUB's."""
    path, cases = folder / "input.ptx", HERE.parent / "fixtures/cases"

    def compiled(source: Path) -> str:
        run(["nvcc", "-std=c++17", "-arch=sm_90", "-lineinfo", "-ptx", f"-I{cases}", str(source), "-o", str(path)])
        return path.read_text()

    own, library = compiled(HERE / "kernels.cu"), compiled(cases / "driver/clean_algorithms.cu")
    kernels = own[own.index(".visible .entry") : own.index("\t.file")]
    inputs = {
        f"the benchmarks, {count} times": own.replace(
            kernels, "".join(re.sub(r"(?<=\.entry )", f"copy{copy}", kernels) for copy in range(count))
        )
        for count in (4, 40, 400)
    }
    print("\n| rewriting | MB | MB/s | MB/s for each core |\n|---|---:|---:|---:|")
    for name, ptx in {**inputs, "Thrust and CUB": library}.items():
        size, taken = path.write_text(ptx) / 1e6, cost([cuguard, "instrument", str(path)])
        print(f"| {name} | {size:.1f} | {size / taken.seconds:.0f} | {size / taken.processor_seconds:.0f} |")


def main() -> int:
    sizes, others = ["large", "small", "unqueued"], ["host", "start-up", "rewriting", "triton", "training"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuguard", help="the path of the cuguard command")
    parser.add_argument("--only", nargs="+", choices=sizes + others, default=sizes + others)
    parser.add_argument("--no-sanitizer", action="store_true", help=f"leave out {SANITIZER}, which is slow")
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many is printed")
    parser.add_argument("--first-step-rounds", type=int, default=3, help="the same, for the start of training")
    args = parser.parse_args()
    plain = {"native": [], "cuguard": [args.cuguard, "run", "--"]}
    sanitizer = {} if args.no_sanitizer else {SANITIZER: [SANITIZER, "--report-api-errors", "no"]}
    tools = {**plain, "cuguard --no-proofs": [args.cuguard, "run", "--no-proofs", "--"], **sanitizer}
    are_equal = []
    with tempfile.TemporaryDirectory() as folder:
        kernels, calls, without_ptx = (f"{folder}/{name}" for name in ("kernels", "host", "host-without-ptx"))
        builds = [
            (kernels, "kernels.cu", ["-lineinfo"]),
            (calls, "host.cu", ["-lineinfo"]),
            (without_ptx, "host.cu", []),
        ]
        for program, source, flags in builds if {*args.only} - {"rewriting", "triton", "training"} else ():
            run(["nvcc", "-O2", "-std=c++17", "-arch=native", *flags, str(HERE / source), "-o", program])
        for size in (size for size in sizes if size in args.only):
            commands = {name: [*tool, kernels, size] for name, tool in tools.items()}
            are_equal.append(ratios(f"{size} inputs", best_of_rounds(commands, args.rounds)))
        if "host" in args.only:
            commands = {name: [*tool, calls] for name, tool in tools.items()}
            commands["cuguard, no PTX"] = [*plain["cuguard"], without_ptx]
            commands["cuguard --watchdog"] = [args.cuguard, "run", "--watchdog", "1h", "--", calls]
            host(commands, args.rounds)
        if "start-up" in args.only:
            start_up(plain, calls, Path(folder), 4 * args.rounds)
        if "rewriting" in args.only:
            rewriting(args.cuguard, Path(folder))
    if "triton" in args.only:
        script = [sys.executable, str(HERE / "triton_kernels.py")]
        commands = {name: [*tool, *script] for name, tool in {**plain, **sanitizer}.items()}
        are_equal.append(ratios("Triton", best_of_rounds(commands, args.rounds)))
    if "training" in args.only:
        steps = taking_turns.time_steps(plain, args.rounds)
        steps |= {name: taking_turns.time_one_step(tool) for name, tool in sanitizer.items()}
        are_equal.append(ratios("training step", steps, has_mean=False))
        for mode in ("eager", "reduce-overhead"):
            commands = {name: [*tool, *taking_turns.SCRIPT, "--first", mode] for name, tool in plain.items()}
            ratios("start, and GPU memory", best_of_rounds(commands, args.first_step_rounds), has_mean=False)
    return not all(are_equal)


if __name__ == "__main__":
    sys.exit(main())
