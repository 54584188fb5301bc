#!/usr/bin/env python3
"""Count the bugs in fixtures/cases that cuguard and compute-sanitizer each report. Needs a GPU and nvcc.

Any error counts, whatever it says; tests/gpu.rs holds cuguard to the kind, the kernel and the line.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CASES = Path(__file__).resolve().parent.parent / "fixtures/cases"
FOUND = 86


def header(case: Path, key: str) -> list[str]:
    found = re.search(rf"^(?://|#) {key}: (.*)", case.read_text(), re.MULTILINE)
    return found[1].split() if found else []


def verdicts(case: Path) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, str(case)] if case.suffix == ".py" else [f"{folder}/case"]
        if case.suffix == ".cu":
            own = header(case, "nvcc")
            target = [] if "-gencode" in own else ["-arch=sm_90", "-lineinfo"]
            subprocess.run(["nvcc", "-w", f"-I{CASES}", str(case), *own, *target, "-o", *program], check=True)
        tools = [
            [sys.argv[1], "run", *header(case, "cuguard")],
            ["compute-sanitizer", f"--error-exitcode={FOUND}", "--track-stream-ordered-races=all"],
        ]
        return [subprocess.run([*tool, *program], capture_output=True).returncode == FOUND for tool in tools]


def main() -> None:
    # compute-sanitizer has no time limit to set, and slows a long kernel to minutes.
    cases = [case for case in sorted(CASES.glob("*/*.*")) if header(case, "expect")[0] not in ("clean", "timeout")]
    with ThreadPoolExecutor(12) as pool:
        results = dict(zip(cases, pool.map(verdicts, cases), strict=True))
    for position, tool in enumerate(["cuguard", "compute-sanitizer"]):
        missed = [f"{case.parent.name}/{case.stem}" for case, caught in results.items() if not caught[position]]
        print(f"{tool}: {len(cases) - len(missed)} of {len(cases)}; misses {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
