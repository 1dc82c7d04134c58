"""The three ways in which the benchmark starts a process. Each has its own memory, and then frees the accelerator."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from worker import Case

_HERE = Path(__file__).parent


def probe(name: str, *arguments: Any, environment: dict[str, str] | None = None) -> Any:
    """What a function of probes.py returns."""
    words = [sys.executable, str(_HERE / "probes.py"), name, json.dumps(arguments)]
    return json.loads(subprocess.check_output(words, env=os.environ | (environment or {})))


def command(name: str, words: list[str], environment: dict[str, str] | None = None) -> None:
    """Runs one of the product's commands."""
    words = [sys.executable, "-m", f"dptta_jax.{name}", *words]
    done = subprocess.run(words, env=os.environ | (environment or {}), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}Error: dptta_jax.{name} failed; its output is above.")


@contextlib.contextmanager
def worker(python: str, script: str, case: Case) -> Iterator[Callable[[str], dict[str, Any]]]:
    """A side, as a function from a request to its answer."""

    def ask(request: str) -> dict[str, Any]:
        print(request, file=process.stdin, flush=True)
        if not (process.stdout and (answer := process.stdout.readline())):
            sys.exit(
                f"Error: {script} failed; its output is above. The peers need: pip install '.[peer]' (or --no_peer)."
            )
        return json.loads(answer)

    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # the sides share one GPU
    words = [python, str(_HERE / script), json.dumps(case._asdict())]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as process:
        yield ask
