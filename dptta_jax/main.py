"""Adapts a classifier to unlabelled images, predicts them, and says whether it has become better.

python -m dptta_jax.main --config=sar
python -m dptta_jax.main --config=tent --config.data.source=/data/imagenet-c --config.epsilon=5 --workdir=runs/a
python -m dptta_jax.main --config=auto --config.data.source=/data/scans --config.epsilon=3 --state=nightly
"""

from dptta_jax.cli import flags, process, summary
from dptta_jax.cli.nights import run_night
from dptta_jax.cli.workdirs import chosen_workdir
from dptta_jax.errors import UserError
from dptta_jax.running import hosts
from dptta_jax.running.job import run_job
from dptta_jax.running.plan import Planner, plan_trials
from dptta_jax.storage.manifest import stored_trials
from dptta_jax.storage.neighbours import runs_beside
from dptta_jax.storage.workdir import Workdir


def main(words: list[str]) -> None:
    parser = flags.config_parser("main", __doc__, "auto, tent, eata, sar, deyo or deyo_come")
    flags.add_job_flags(parser)
    parser.add_argument("--state", help="a folder to carry on from: it learns only from what is new, under one ε")
    given, rest = parser.parse_known_args(words)
    config = flags.single_config(given.config, rest)
    if given.state is not None:
        if not given.state or given.coordinator or given.num_processes or given.detect_cluster:
            raise UserError("--state takes a folder, and runs on one host. Leave out the flags for several hosts.")
        run_night(config, given.state, given.workdir, given.dry_run)
        return
    process.join_hosts(given)
    workdir = Workdir(hosts.from_leader(lambda: chosen_workdir(given.workdir, config.mode, [config])))
    trials = plan_trials([config], False, Planner(hosts.from_leader(lambda: stored_trials(given.workdir))))
    process.say(summary.run_opening(trials[0]))
    if given.dry_run:
        return
    process.say(f"Workdir  {workdir.location}")
    [results] = run_job(trials, workdir, process.say)
    others = runs_beside(workdir, [results]) if config.mode != "source" else []
    process.say(summary.run_closing(results, workdir.location, others))


if __name__ == "__main__":
    process.run_command(main)
