"""What the launchers share. They need the standard library alone, so they run on a laptop or a login node."""

import argparse
import contextlib
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO

PREEMPTED = 143  # the exit code of a job that saved its state on SIGTERM
BAD_INPUT = 2
_LONGEST_SECONDS = 1800


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", required=True, help="the job's workdir; a restart carries on from it")
    parser.add_argument("--dry_run", action="store_true", help="print the commands, and run none")
    return parser


def refuse(message: str) -> NoReturn:
    say(f"Error: {message}", sys.stderr)
    sys.exit(BAD_INPUT)


def parse(parser: argparse.ArgumentParser, needs_job: bool = True) -> tuple[argparse.Namespace, list[str]]:
    """The launcher's own flags, and Python's arguments for the job that follows `--`."""
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    flags, job = parser.parse_args(words[:cut]), words[cut + 1 :]
    if not job and not needs_job:
        return flags, []
    if not job or job[0] not in ("main", "sweep"):
        refuse("end the command with the job, such as: -- sweep --config=sweeps/epsilon")
    if any(word.startswith("--workdir") for word in job):
        refuse("give --workdir to the launcher, before the --.")
    return flags, ["-m", f"dptta_jax.{job[0]}", *job[1:], f"--workdir={flags.workdir}"]


def run(command: Sequence[str], dry_run: bool, stdin: str | None = None, capture: bool = False) -> tuple[int, str]:
    """The exit code, and the output if it is captured. No shell is involved."""
    say(shlex.join(command))
    if dry_run:
        print(stdin or "", end="")
        return 0, ""
    try:
        done = subprocess.run(command, input=stdin, text=True, stdout=subprocess.PIPE if capture else None, check=False)
    except FileNotFoundError:
        not_installed(command)
    return done.returncode, (done.stdout or "").strip()


def not_installed(command: Sequence[str]) -> NoReturn:
    sys.exit(f"Error: {command[0]} is not installed here. Install it, or use --dry_run to see the commands.")


def run_to_its_end(command: Sequence[str], dry_run: bool) -> tuple[int, str]:
    """As `run` with `capture`, but cut off from the terminal, whose Ctrl-C or closing would end the command."""
    say(shlex.join(command))
    if dry_run:
        return 0, ""
    try:
        done = subprocess.run(
            command, input="", text=True, capture_output=True, start_new_session=True, timeout=_LONGEST_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        say(str(error), sys.stderr)
        return 1, ""
    if done.stderr:
        say(done.stderr.rstrip(), sys.stderr)
    return done.returncode, done.stdout.strip()


def say(text: str, stream: TextIO = sys.stdout) -> None:
    with contextlib.suppress(OSError):  # the terminal or the pipe has gone, and there may be cleaning up to do
        print(text, file=stream, flush=True)
