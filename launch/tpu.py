"""Runs a job on a Cloud TPU pod slice. `all` creates, installs, runs, deletes and fetches.

python launch/tpu.py all --name=dptta --zone=us-west4-a --workdir=gs://bucket/eps -- sweep --config=sweeps/epsilon
"""

import argparse
import shlex
import sys
import tarfile
import tempfile
from pathlib import Path

from common import BAD_INPUT, parse, parser_for, refuse, run, say
from interruptions import Interruptions
from tpu_job import run_detached
from tpu_slice import Slice

CHECKOUT = Path(__file__).resolve().parent.parent
_SHIPPED = ("pyproject.toml", "README.md", "LICENSE", "NOTICE", "dptta_jax", "configs")
# The VM's own Python may be older than 3.11, so uv provides one.
_INSTALL = (
    "mkdir -p dptta && tar -xzf dptta.tar.gz -C dptta && cd dptta && python3 -m pip install --user uv"
    " && python3 -m uv venv --clear --python 3.12 .venv && python3 -m uv pip install --python .venv/bin/python '.[tpu]'"
)
_CHECKPOINTS = "^(.*/)?checkpoint(/.*)?$"  # at any depth: a sweep's tuning/ has its own
LEFT_BEHIND = 3  # the exit code when a slice may still exist


def install(pod: Slice) -> None:
    name = pod.flags.name
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "dptta.tar.gz"
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            for part in _SHIPPED:
                tar.add(CHECKOUT / part, part, filter=lambda entry: None if "__pycache__" in entry.name else entry)
        if not pod.on_all_workers("scp", str(archive), f"{name}:"):
            sys.exit(f"Error: gcloud's scp failed for {name}; its message is above.")
    for what, command in (("the install", _INSTALL), ("--setup", pod.flags.setup)):
        if command and run_detached(pod, command):
            sys.exit(f"Error: {what} failed on {name}; its output is above.")


def run_job(pod: Slice, job: list[str]) -> None:
    command = f"cd dptta && {shlex.join(['.venv/bin/python', *job, '--detect_cluster'])}"
    restarts = pod.flags.restarts if pod.flags.spot else 0
    while code := run_detached(pod, command):
        if code == BAD_INPUT:
            refuse("the job refused its input; its message is above.")
        if not (restarts and pod.was_preempted()):
            sys.exit(f"Error: the job failed; its output is above. The same command resumes {pod.flags.workdir}.")
        restarts -= 1
        if not pod.delete():
            sys.exit(f"Error: the preempted slice could not be deleted. The same command resumes {pod.flags.workdir}.")
        pod.create()
        install(pod)


def fetch(flags: argparse.Namespace, interruptions: Interruptions) -> None:
    """Leaves the resume checkpoints behind: they hold noise keys."""
    command = ["gcloud", "storage", "rsync", "--recursive", f"--exclude={_CHECKPOINTS}", flags.workdir]
    with interruptions.allowed():
        if run([*command, flags.fetch_to or f"runs/{flags.name}"], flags.dry_run)[0]:
            sys.exit(f"Error: fetching failed. The results are still in {flags.workdir}.")


def act(pod: Slice, job: list[str], interruptions: Interruptions) -> None:
    """However it ends, this tries to delete a slice that it requested and is not to hand over."""
    action, is_gone, hands_over = pod.flags.action, True, pod.flags.action == "run"
    try:
        try:
            if action in ("all", "create"):
                pod.create()
                hands_over = action == "create"
            if action in ("all", "install"):
                install(pod)
            if action in ("all", "run"):
                run_job(pod, job)
        finally:
            if action == "delete" or (pod.was_requested and not hands_over):
                is_gone = False  # should the delete itself raise
                is_gone = pod.delete()
        if action in ("all", "fetch"):  # from the bucket, so the slice need not be paid for meanwhile
            fetch(pod.flags, interruptions)
    finally:
        if not is_gone:  # last, and in place of any other exit code
            ending = sys.exc_info()[1]
            earlier = [str(ending)] if ending and not isinstance(getattr(ending, "code", None), int) else []
            say("\n".join([*earlier, pod.warning()]), sys.stderr)
            sys.exit(LEFT_BEHIND)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("action", choices=["all", "create", "install", "run", "fetch", "delete"])
    parser.add_argument("--name", required=True)
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--accelerator", default="v5litepod-32")
    parser.add_argument("--runtime", default="v2-alpha-tpuv5-lite")
    parser.add_argument("--spot", action="store_true", help="cheaper, and made again if it is preempted")
    parser.add_argument("--restarts", type=int, default=10, help="the most times that a spot slice is made again")
    parser.add_argument("--setup", help="a shell command for every worker after the install, to copy data, say")
    parser.add_argument("--fetch_to", help="the local folder for results (default: runs/NAME)")
    parser.add_argument("--poll_seconds", type=float, default=30)
    flags, job = parse(parser, needs_job=False)
    if flags.action in ("all", "run") and not job:
        refuse("end the command with the job, such as: -- sweep --config=sweeps/epsilon")
    if not flags.workdir.startswith("gs://"):
        refuse("--workdir must be a gs:// path, since a slice's own disks go when it does.")
    if flags.restarts < 0 or not 0 <= flags.poll_seconds <= 3600:
        refuse("--restarts must be 0 or more, and --poll_seconds from 0 to 3600.")
    interruptions = Interruptions()
    act(Slice(flags, interruptions), job, interruptions)


if __name__ == "__main__":
    main()
