"""Runs a job as several processes on this machine, as it would run on several hosts.

python launch/local.py --processes=2 --workdir=runs/eps -- sweep --config=sweeps/epsilon
"""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time

from common import BAD_INPUT, parse, parser_for, refuse

_GRACE_SECONDS = 5


def processes(job: list[str], count: int, gpus: bool, port: int) -> list[tuple[dict[str, str], list[str]]]:
    """Each one's own environment variables, and its command."""
    cores = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(max(1, (os.cpu_count() or 1) // count))}
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    if gpus and len(cards) < count:
        refuse(f"CUDA_VISIBLE_DEVICES has fewer than {count} GPUs. Lower --processes.")
    shared = [sys.executable, *job, f"--coordinator=127.0.0.1:{port}", f"--num_processes={count}"]
    return [
        ({"CUDA_VISIBLE_DEVICES": cards[n]} if gpus else cores, [*shared, f"--process_id={n}"]) for n in range(count)
    ]


def run_once(plan: list[tuple[dict[str, str], list[str]]], asked_to_stop: list[int]) -> int:
    """Waits for all. Once one has failed the others cannot go on, so they are ended too."""
    # In sessions of their own, so that Ctrl-C reaches each just once, from here.
    children = [subprocess.Popen(command, env=os.environ | own, start_new_session=True) for own, command in plan]

    def forward(number: int, frame: object) -> None:
        asked_to_stop.append(number)
        for child in children:
            child.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, forward)
    while None in (codes := [child.poll() for child in children]) and not any(codes):
        time.sleep(0.1)
    for child in children:
        try:
            child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
    first = next((code for code in codes if code), 0)
    return 128 - first if first < 0 else first


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--gpus", action="store_true", help="one GPU for each process, in place of CPU cores")
    parser.add_argument("--restarts", type=int, default=0, help="how often to restart after a process is killed")
    flags, job = parse(parser)
    if flags.processes < 1 or flags.restarts < 0:
        refuse("--processes must be 1 or more, and --restarts 0 or more.")
    asked_to_stop: list[int] = []
    for _ in range(flags.restarts + 1):
        plan = processes(job, flags.processes, flags.gpus, free_port())
        for own, command in plan:
            print(shlex.join(["env", *(f"{name}={value}" for name, value in own.items()), *command]), flush=True)
        code = 0 if flags.dry_run else run_once(plan, asked_to_stop)
        if code in (0, BAD_INPUT) or asked_to_stop:  # bad input would fail again
            break
    return code


if __name__ == "__main__":
    sys.exit(main())
