"""Runs a job on a Cloud TPU pod slice. `all` creates, installs, runs, fetches and deletes.

python launch/tpu.py all --name=dptta --zone=us-west4-a --workdir=gs://bucket/eps -- sweep --config=sweeps/epsilon
"""

import argparse
import shlex
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from common import parse, parser_for, run

CHECKOUT = Path(__file__).resolve().parent.parent
_SHIPPED = ("pyproject.toml", "README.md", "LICENSE", "NOTICE", "dptta_jax", "configs")
# The VM's own Python may be older than 3.11, so uv provides one.
_INSTALL = (
    "mkdir -p dptta && tar -xzf dptta.tar.gz -C dptta && cd dptta && python3 -m pip install --user uv"
    " && python3 -m uv venv --clear --python 3.12 .venv && python3 -m uv pip install --python .venv/bin/python '.[tpu]'"
)
_GONE = ("", "FAILED", "SUSPENDING", "SUSPENDED", "DELETING")


class Slice:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self._where = [f"--zone={flags.zone}", *([f"--project={flags.project}"] if flags.project else [])]

    def create(self) -> None:
        flags = self.flags
        shape = [f"--accelerator-type={flags.accelerator}", f"--runtime-version={flags.runtime}"]
        self._must(
            "queued-resources", "create", flags.name, f"--node-id={flags.name}", *shape, *["--spot"] * flags.spot
        )
        while (state := self._state()) != "ACTIVE":
            if state in _GONE:
                sys.exit(f"Error: the slice {flags.name} did not start ({state or 'not found'}). Check quota and zone.")
            time.sleep(flags.poll_seconds)

    def install(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            archive = Path(folder) / "dptta.tar.gz"
            with tarfile.open(archive, "w:gz") as tar:
                for name in _SHIPPED:
                    tar.add(CHECKOUT / name, name, filter=lambda entry: None if "__pycache__" in entry.name else entry)
            self._must("tpu-vm", "scp", str(archive), f"{self.flags.name}:", "--worker=all")
        for command in filter(None, [_INSTALL, self.flags.setup]):
            self._must("tpu-vm", "ssh", self.flags.name, "--worker=all", f"--command={command}")

    def run(self, job: list[str]) -> None:
        command = f"--command=cd dptta && {shlex.join(['.venv/bin/python', *job, '--detect_cluster'])}"
        restarts = self.flags.restarts if self.flags.spot else 0
        while self._gcloud("tpu-vm", "ssh", self.flags.name, "--worker=all", command)[0]:
            if not (restarts and self._was_preempted()):
                sys.exit("Error: the job failed; its output is above. The same command resumes it.")
            restarts -= 1
            self.delete()
            self.create()
            self.install()

    def fetch(self) -> None:
        """Leaves the resume checkpoint behind: it holds noise keys."""
        command = ["gcloud", "storage", "rsync", "--recursive", "--exclude=^checkpoint/", self.flags.workdir]
        if run([*command, self.flags.fetch_to or f"runs/{self.flags.name}"], self.flags.dry_run)[0]:
            sys.exit(f"Error: fetching failed. The results are still in {self.flags.workdir}.")

    def delete(self) -> None:
        self._must("queued-resources", "delete", self.flags.name, "--force", "--quiet")

    def _was_preempted(self) -> bool:
        for _ in range(4):  # the job stops at the notice, a little before the slice does
            if self._state() != "ACTIVE":
                return True
            time.sleep(self.flags.poll_seconds)
        return False

    def _state(self) -> str:
        _, state = self._gcloud("queued-resources", "describe", self.flags.name, "--format=value(state.state)")
        return "ACTIVE" if self.flags.dry_run else state

    def _gcloud(self, *words: str) -> tuple[int, str]:
        return run(["gcloud", "compute", "tpus", *words, *self._where], self.flags.dry_run, capture="describe" in words)

    def _must(self, *words: str) -> None:
        if self._gcloud(*words)[0]:
            sys.exit(f"Error: gcloud's {words[0]} {words[1]} failed for {self.flags.name}; its message is above.")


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
        sys.exit("Error: end the command with the job, such as: -- sweep --config=sweeps/epsilon")
    if not flags.workdir.startswith("gs://"):
        sys.exit("Error: --workdir must be a gs:// path, since a slice's own disks go when it does.")
    pod = Slice(flags)
    if flags.action != "all":
        getattr(pod, flags.action)(*[job] * (flags.action == "run"))
        return
    pod.create()
    try:
        pod.install()
        pod.run(job)
        pod.fetch()
    finally:
        pod.delete()  # a slice that is left behind costs money, and the workdir outlives it


if __name__ == "__main__":
    main()
