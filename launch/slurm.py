"""Submits a job to Slurm, with one process for each GPU. It saves and requeues itself before its time runs out.

python launch/slurm.py --nodes=2 --gpus_per_node=4 --workdir=/scratch/paper -- sweep --config=sweeps/paper
"""

import shlex
import sys

from common import PREEMPTED, parse, parser_for, refuse, run


def batch_script(python: str, job: list[str]) -> str:
    """From Slurm 22.05 to 23.11, `srun` does not inherit `--cpus-per-task`, and would give each task one core."""
    return f"""#!/bin/bash
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" {shlex.join([python, *job, "--detect_cluster"])}
code=$?
if [ "$code" -eq {PREEMPTED} ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$code"
"""


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus_per_node", type=int, default=1)
    parser.add_argument("--cpus_per_gpu", type=int, default=8, help="for decoding images")
    parser.add_argument("--time", default="04:00:00")
    parser.add_argument("--python", default=sys.executable, help="one with dptta_jax and its cuda extra")
    parser.add_argument("--sbatch", action="append", default=[], help="a further flag, as --sbatch=--partition=gpu")
    flags, job = parse(parser)
    if min(flags.nodes, flags.gpus_per_node, flags.cpus_per_gpu) < 1:
        refuse("--nodes, --gpus_per_node and --cpus_per_gpu must be 1 or more.")
    command = [
        "sbatch",
        "--job-name=dptta",
        f"--nodes={flags.nodes}",
        f"--gpus-per-node={flags.gpus_per_node}",
        f"--ntasks-per-node={flags.gpus_per_node}",  # JAX takes one GPU for each task
        f"--cpus-per-task={flags.cpus_per_gpu}",
        f"--time={flags.time}",
        "--signal=TERM@120",
        "--requeue",
        "--open-mode=append",
        *flags.sbatch,
    ]
    return run(command, flags.dry_run, stdin=batch_script(flags.python, job))[0]


if __name__ == "__main__":
    sys.exit(main())
