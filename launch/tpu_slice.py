"""A Cloud TPU slice from its request to its deletion. It is billed for as long as it exists."""

import argparse
import shlex
import subprocess
import sys
import time

from common import not_installed, refuse, run, run_to_its_end, say
from interruptions import Interruptions

_GONE = ("FAILED", "SUSPENDING", "SUSPENDED", "DELETING")
_CHANGING = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")  # a delete may be refused until these have passed
_MOST_FAILURES, _MOST_POLLS_WHILE_CHANGING, _LONGEST_POLL_SECONDS = 5, 120, 600


class Slice:
    def __init__(self, flags: argparse.Namespace, interruptions: Interruptions) -> None:
        self.flags, self._interruptions = flags, interruptions
        self.was_requested = False  # by this process, which is then the one to delete it
        self._describe = self._command("queued-resources", "describe", flags.name, "--format=value(state.state)")
        self._list = self._command("queued-resources", "list", "--format=value(name)")
        self._delete = self._command("queued-resources", "delete", flags.name, "--force", "--quiet")

    def create(self) -> None:
        flags = self.flags
        if self._is_among(self._ask(self._list)):
            refuse(f"a slice {flags.name} exists already. Use `run` or `delete` on it, or another --name.")
        shape = [f"--accelerator-type={flags.accelerator}", f"--runtime-version={flags.runtime}"]
        words = ["queued-resources", "create", flags.name, f"--node-id={flags.name}", *shape, *["--spot"] * flags.spot]
        self.was_requested = True  # even if gcloud fails: it may have lost only the answer
        # Were it interrupted, the request could arrive after the delete that is to undo it.
        if run_to_its_end(self._command(*words), flags.dry_run)[0]:
            sys.exit(f"Error: gcloud could not create {flags.name}; its message is above.")
        while (state := self._state()) != "ACTIVE":
            if state in _GONE:
                sys.exit(f"Error: the slice {flags.name} did not start ({state}). Check quota and zone.")
            self.wait()

    def on_all_workers(self, *words: str) -> bool:
        """Whether this `scp` or `ssh` succeeded."""
        with self._interruptions.allowed():
            return not run(self._command("tpu-vm", *words, "--worker=all"), self.flags.dry_run)[0]

    def poll(self, script: str) -> tuple[bool, str]:
        """Whether every worker ran it, and what they printed."""
        return self._quietly(self._command("tpu-vm", "ssh", self.flags.name, f"--command={script}", "--worker=all"))

    def is_alive(self) -> bool | None:
        """None while the cloud cannot be reached."""
        answered, state = self._quietly(self._describe)
        if answered:
            return state.strip() not in _GONE
        answered, names = self._quietly(self._list)
        return self._is_among(names) if answered else None

    def was_preempted(self) -> bool:
        for _ in range(4):  # the job stops at the notice, a little before the slice does
            if self._state() in _GONE:
                return True
            self.wait()
        return False

    def delete(self) -> bool:
        """Whether the slice is known to be gone. No signal interrupts this."""
        dry_run, failures = self.flags.dry_run, 0
        say(f"Deleting {self.flags.name}. This can take minutes, and Ctrl-C does not stop it.")
        for _ in range(_MOST_POLLS_WHILE_CHANGING):
            if run_to_its_end(self._delete, dry_run)[0] == 0 or self._is_known_to_be_absent():
                self.was_requested = False
                return True
            failures += run_to_its_end(self._describe, dry_run)[1] not in _CHANGING
            if failures == _MOST_FAILURES:
                break
            time.sleep(self.flags.poll_seconds)
        return False

    def warning(self) -> str:
        """What to say when `delete` has failed."""
        text = f"THE SLICE {self.flags.name} WAS NOT DELETED, AND MAY STILL BE BILLED. Delete it with:"
        return "\n".join(["!" * 80, text, shlex.join(self._delete), "!" * 80])

    def _is_known_to_be_absent(self) -> bool:
        """By a listing, since `describe` fails alike for a slice that is gone and for a network that is."""
        code, names = run_to_its_end(self._list, self.flags.dry_run)
        return code == 0 and not self._is_among(names)

    def _is_among(self, names: str) -> bool:
        return self.flags.name in [name.rpartition("/")[2] for name in names.split()]

    def _state(self) -> str:
        state = self._ask(self._describe)
        return "ACTIVE" if self.flags.dry_run else state

    def _ask(self, command: list[str]) -> str:
        for _ in range(_MOST_FAILURES):
            with self._interruptions.allowed():
                code, answer = run(command, self.flags.dry_run, capture=True)
            if code == 0:
                return answer
            self.wait()
        sys.exit(f"Error: gcloud failed {_MOST_FAILURES} times to tell of {self.flags.name}; its message is above.")

    def _quietly(self, command: list[str]) -> tuple[bool, str]:
        """gcloud's remarks on each connection are shown only if it fails."""
        with self._interruptions.allowed():
            try:
                done = subprocess.run(
                    command, input="", capture_output=True, errors="replace", timeout=_LONGEST_POLL_SECONDS
                )
            except subprocess.TimeoutExpired:
                return False, ""
            except FileNotFoundError:
                not_installed(command)
        if done.returncode:
            say(done.stderr.rstrip(), sys.stderr)
        return not done.returncode, done.stdout

    def wait(self) -> None:
        with self._interruptions.allowed():
            time.sleep(self.flags.poll_seconds)

    def _command(self, *words: str) -> list[str]:
        project = [f"--project={self.flags.project}"] if self.flags.project else []
        return ["gcloud", "compute", "tpus", *words, f"--zone={self.flags.zone}", *project]
