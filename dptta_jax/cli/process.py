"""Sets a process up for a command. Global options are set here alone, and never by an import."""

import argparse
import ctypes
import gc
import importlib.util
import io
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import jax
from PIL import Image

from dptta_jax.data.loader import core_count
from dptta_jax.errors import SourceLost, UserError, first_line, printable
from dptta_jax.running import hosts
from dptta_jax.running.stopping import Stopped
from dptta_jax.storage.workdir import Unreachable

_A_DAY = 86_400
_KEEP_FREED_MEMORY = {-8: 1, -4: 0, -1: 2**31 - 1}  # M_ARENA_MAX, M_MMAP_MAX and M_TRIM_THRESHOLD in malloc.h


def set_up_process() -> None:
    """One JAX device for each CPU core, and a compilation cache, unless the user has set either."""
    flags = os.environ.get("XLA_FLAGS", "")
    # An accelerator's plugin reads XLA_FLAGS too, and aborts on a flag that its own version does not know.
    has_plugin = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    if "xla_cpu_collective" not in flags and (not has_plugin or os.environ.get("JAX_PLATFORMS") == "cpu"):
        # By default a core that waits 40 seconds for another aborts the process, and a step may take longer.
        for limit in ("call_terminate_timeout", "call_warn_stuck_timeout"):
            flags += f" --xla_cpu_collective_{limit}_seconds={_A_DAY}"
        os.environ["XLA_FLAGS"] = flags.strip()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "xla_force_host_platform_device_count" not in flags:
        jax.config.update("jax_num_cpu_devices", core_count())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dptta_jax"
        if os.access(next(folder for folder in (cache, *cache.parents) if folder.exists()), os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(cache))
    if not has_plugin and platform.libc_ver()[0] == "glibc":
        # Each step asks for its activations' memory anew. If that has gone back to the kernel, the page faults can
        # take as long as the step of a few images.
        for option in _KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(*option)
    Image.MAX_IMAGE_PIXELS = None  # the decoder has a limit of its own


def join_hosts(flags: argparse.Namespace) -> None:
    given = [flags.coordinator, flags.num_processes, flags.process_id]
    # That service takes SIGTERM for itself, and would let planning go on as if there had been none.
    jax.config.update("jax_enable_preemption_service", False)
    if flags.detect_cluster:
        jax.distributed.initialize()
    elif any(value is not None for value in given):
        if None in given or not 0 <= flags.process_id < flags.num_processes or ":" not in flags.coordinator:
            raise UserError("Give --coordinator=HOST:PORT, --num_processes, and a --process_id below that count.")
        address, count, own = given
        jax.distributed.initialize(
            address, count, own, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    else:
        return
    # Only the first host writes the cache, and hosts can hang when one loads a program that another compiles.
    if jax.default_backend() == "cpu" or "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_enable_compilation_cache", False)


def say(text: str) -> None:
    if hosts.is_leader():
        print(printable(text), flush=True)


def run_command(main: Callable[[list[str]], None]) -> NoReturn:
    """Runs `main`, and ends in a short message, not a traceback, for anything that a user can mend."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names, and for ε on a narrow terminal
    set_up_process()
    gc.set_threshold(50_000, 20)  # tracing makes many small objects, and collecting them often is slow
    try:
        main(sys.argv[1:])
    except UserError as error:
        _fail(f"Error: {error}", 2)
    except Stopped as stop:
        _fail(str(stop), stop.exit_code)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except BrokenPipeError:  # the reader of our output has gone, as `head` does
        os._exit(141)
    except (SourceLost, Unreachable) as error:
        _fail(f"Error: {error}", 1)
    except OSError as error:
        _fail(f"Error: {first_line(error)}. Free some space or mend the path, then run the same command again.", 1)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            _fail("Error: out of memory. Lower --config.microbatch, batch_size or trials_per_wave.", 1)
        raise
    gc.freeze()  # or Python would look through them all once more on exit
    sys.exit(0)


def _fail(message: str, code: int) -> NoReturn:
    print(printable(message), file=sys.stderr, flush=True)
    sys.exit(code)
