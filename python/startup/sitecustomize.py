"""Runs as Python starts under `cuguard run`, and adapts CUDA frameworks as they are imported.

Line information makes a compiler keep the PTX inside the cubin, and leaves the code as it is. Each framework's cache
either keys on it or stays valid with it.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def change_arguments(owner: Any, name: str, change: Callable[[dict[str, Any]], None]) -> None:
    """Lets `change` edit the arguments of each call of `owner.name`, by their names."""
    import inspect

    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def changed(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        change(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    setattr(owner, name, changed)


def adapt_cupy(cupy: Any) -> None:
    import ctypes
    import threading

    def add_line_information(arguments: dict[str, Any]) -> None:
        options = tuple(arguments.get("options", ()))
        if "options" in arguments and not {"-G", "--device-debug", "-lineinfo", "--generate-line-info"} & set(options):
            arguments["options"] = (*options, "-lineinfo")

    change_arguments(cupy.cuda.compiler, "_compile_with_cache_cuda", add_line_information)
    declare = ctypes.PyDLL("cuguard.dll" if sys.platform == "win32" else None).cuguard_block_allocated
    declare.argtypes, declare.restype = [ctypes.c_size_t] * 3, None

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "cuguard"

        def malloc_postprocess(self, **block: int) -> None:
            declare(block["mem_ptr"], block["size"], block["mem_size"])

        def free_preprocess(self, **block: int) -> None:
            declare(block["mem_ptr"], 0, 0)

    # Hooks are per thread. One that allocated unseen would leave its blocks looking freed.
    def watch_this_thread() -> None:
        Hook().__enter__()

    def watch_and_run(thread: threading.Thread) -> None:
        watch_this_thread()
        bootstrap(thread)

    if threading.active_count() > 1:
        raise RuntimeError("other threads were running before it was imported")
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
    threading.Thread._bootstrap_inner = watch_and_run  # type: ignore[attr-defined]
    watch_this_thread()


def adapt_numba(dispatcher: Any) -> None:
    def add_line_information(arguments: dict[str, Any]) -> None:
        if "lineinfo" in arguments and not arguments.get("debug"):
            arguments["lineinfo"] = True

    change_arguments(dispatcher._Kernel, "__init__", add_line_information)
    change_arguments(sys.modules["numba.cuda.cudadrv.driver"]._Linker, "__init__", add_line_information)


def adapt_jax(version: Any) -> None:
    flag, flags = "--xla_gpu_generate_line_info", os.environ.get("XLA_FLAGS", "")
    # XLA aborts on a flag that it does not know, and takes the variable for a file name unless it starts with one.
    if version.__version_info__ >= (0, 6) and flag not in flags and flags.lstrip()[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} {flag}=true".strip()


def adapt_extensions(_: Any) -> None:
    """nvcc reads this itself, so the build files stay as they are and nothing is rebuilt."""
    os.environ.setdefault("NVCC_PREPEND_FLAGS", "-lineinfo")


ADAPTERS = {
    "cupy": adapt_cupy,
    "numba.cuda.dispatcher": adapt_numba,
    "jaxlib.version": adapt_jax,
    "torch.utils.cpp_extension": adapt_extensions,
}


class AdaptingFinder:
    """Finds what the other finders would, and runs the adapter once the module has been executed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        execute = getattr(getattr(spec, "loader", None), "exec_module", None)

        def execute_and_adapt(module: ModuleType) -> None:
            spec.loader.exec_module = execute
            spec.loader.exec_module(module)
            try:
                ADAPTERS.pop(name)(module)
            except Exception as error:
                print(f"cuguard: {name} is checked less closely than usual: {error}", file=sys.stderr)

        if execute:
            spec.loader.exec_module = execute_and_adapt
        return spec  # type: ignore[no-any-return]


def hand_over() -> None:
    """Runs the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


sys.meta_path.insert(0, AdaptingFinder())
hand_over()
