"""`pytest --cuguard` runs the tests under cuguard, and fails each one that causes an error."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from _pytest.runner import CallInfo

RESTARTED = "CUGUARD_PYTEST_RESTARTED"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cuguard", action="store_true", help="fail each test in which cuguard finds an error")


def find_checkpoint() -> Callable[[], bytes] | None:
    """The library's function that waits for the device and returns the latest errors, if the library is loaded."""
    import ctypes

    try:
        checkpoint = ctypes.CDLL("cuguard.dll" if sys.platform == "win32" else None).cuguard_checkpoint
    except (AttributeError, OSError):
        return None
    checkpoint.restype = ctypes.c_char_p
    return checkpoint


def restart_under_cuguard() -> None:
    from importlib.metadata import files

    if RESTARTED in os.environ:
        raise pytest.UsageError("--cuguard: the library could not be loaded into this Python")
    command = next(file for file in files("cuguard") or [] if file.name in ("cuguard", "cuguard.exe"))
    line = [str(command.locate()), "run", "--keep-going", "--", sys.executable, *sys.orig_argv[1:]]
    # An error in a process that a test started still fails the run, with pytest's own status for that.
    environment = {"CUGUARD_ERROR_EXITCODE": str(int(pytest.ExitCode.TESTS_FAILED)), **os.environ, RESTARTED: "1"}
    if sys.platform == "win32":
        sys.exit(subprocess.call(line, env=environment))
    os.execve(line[0], line, environment)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """Runs before output is captured, and before a conftest can have started CUDA."""
    if early_config.known_args_namespace.cuguard and find_checkpoint() is None:
        restart_under_cuguard()
    yield


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("cuguard") and (checkpoint := find_checkpoint()):
        config.pluginmanager.register(Judge(checkpoint))


class Judge:
    """Turns the errors of each phase of a test into that phase's failure."""

    def __init__(self, checkpoint: Callable[[], bytes]) -> None:
        self.checkpoint = checkpoint

    def pytest_collection_finish(self) -> None:
        """What importing the tests did wrong fails the run, but is no single test's fault."""
        self.checkpoint()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: CallInfo[None]) -> None:
        errors = self.checkpoint().decode()
        if errors and (call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception)):
            call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(errors, pytrace=False), call.when).excinfo
        elif errors:
            item.add_report_section(call.when, "cuguard", errors)
