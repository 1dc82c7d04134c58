"""Stands in for gcloud, Slurm's commands and a worker's Python. It records its call, and keeps a slice as a file that
holds its states. A slice's workers are two folders, in which `ssh` runs its command with a real shell.

FAULTS maps a call, such as `describe 2` for the second or `describe` for all, to what goes wrong in it.
"""

import json
import os
import signal
import sys
import time

WORKERS = ("worker0", "worker1")


def keep(states):
    with open("slice", "w") as file:
        file.write(" ".join(states))


def on_workers(command):
    for worker in WORKERS:
        os.spawnvp(os.P_WAIT, "bash", ["bash", "-c", f"cd {worker} || exit; {command}"])


def work(worker, words):
    """The job. WORK has what each worker does: it waits for a file, or exits with a code, or its machine restarts."""
    with open("started", "a") as log:
        print(json.dumps([worker, *words]), file=log)
    print(f"{worker} is at work", flush=True)
    task = json.loads(os.environ["FAULTS"]).get(worker, 0)
    if task == "restart":
        os.killpg(0, signal.SIGKILL)  # the session that the launcher's script made for it
    for _ in range(2000 * (task == "wait")):
        if os.path.exists("done"):
            break
        time.sleep(0.01)
    sys.exit(task != "wait" and task)


def main():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or its own traceback would be taken for the launcher's
    name, words, caller = os.path.basename(sys.argv[0]), sys.argv[1:], os.getcwd()
    os.chdir(os.environ["PATH"])
    if name == "python":
        work(os.path.basename(os.path.dirname(caller)), words)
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
    elif fault == "let the job end":
        open("done", "w").close()

    if name == "gcloud" and words[3:4] == ["ssh"]:
        [command] = [word.removeprefix("--command=") for word in words if word.startswith("--command=")]
        if fault == "drop":  # gcloud then sends the command again
            on_workers(f"exec >/dev/null; {command}")
        if "dptta.tar.gz" in command:  # nothing is installed here
            print("dptta-job-state=0")
        else:
            on_workers(command)
    elif verb == "create" and not states:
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
