"""Stands in for gcloud and Slurm's commands. It records its call, and keeps a slice as a file that holds its states.

FAULTS maps a call, such as `describe 2` for the second or `describe` for all, to what goes wrong in it.
"""

import json
import os
import signal
import sys


def keep(states):
    with open("slice", "w") as file:
        file.write(" ".join(states))


def main():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or its own traceback would be taken for the launcher's
    name, words = os.path.basename(sys.argv[0]), sys.argv[1:]
    verb = name if name != "gcloud" else words[3 if words[0] == "compute" else 1]
    verb = "job" if "dptta_jax.sweep" in " ".join(words) else verb
    with open("calls", "a+") as log:
        print(json.dumps([verb, *words, *([sys.stdin.read()] if name == "sbatch" else [])]), file=log)
        log.seek(0)
        count = sum(json.loads(line)[0] == verb for line in log)
    faults = json.loads(os.environ["FAULTS"])
    fault = faults.get(f"{verb} {count}", faults.get(verb))
    with open("slice") as file:
        states = file.read().split()  # its state, and those that it will pass through
    if isinstance(fault, int):  # a signal to the launcher's whole group, as a terminal sends it
        os.killpg(os.getpgid(os.getppid()), fault)
    elif fault == "fail":
        sys.exit(143)
    elif fault == "preempt":
        keep(["SUSPENDED"])
        sys.exit(143)

    if verb == "create" and not states:
        keep(faults.get("states", ["WAITING_FOR_RESOURCES", "ACTIVE"]))
        sys.exit(fault == "lose the answer")
    elif verb == "list":
        print(
            "projects/p/locations/z/queuedResources/pod-2",
            *["projects/p/locations/z/queuedResources/pod"] * bool(states),
        )
    elif verb == "describe" and states:
        print(states[0])
        keep(states[1:] or states)
    elif verb == "delete" and states and states[0] != "PROVISIONING":
        keep([])
    elif verb in ("create", "describe", "delete"):
        sys.exit(1)


if __name__ == "__main__":
    main()
