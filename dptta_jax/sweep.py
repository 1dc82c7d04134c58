"""Runs a grid of trials together, over any config fields.

    python -m dptta_jax.sweep --config=sweeps/epsilon --workdir=runs/eps
    python -m dptta_jax.sweep --config=tent --grid.epsilon=1,5,10 --grid.seed=0,1,2

--grid.FIELD=A,B sweeps a field, and --config.FIELD=A fixes one, whatever the config file's own grid says of it.
"""

from dptta_jax.cli import flags, process, summary
from dptta_jax.cli.workdirs import chosen_workdir
from dptta_jax.config.files import read_config
from dptta_jax.config.grid import expand
from dptta_jax.errors import UserError
from dptta_jax.running import hosts
from dptta_jax.running.job import as_stored, run_job
from dptta_jax.running.rate_search import RateSearch
from dptta_jax.storage.manifest import stored_trials
from dptta_jax.storage.neighbours import runs_beside
from dptta_jax.storage.workdir import Workdir


def main(words: list[str]) -> None:
    parser = flags.config_parser("sweep", __doc__, "sweeps/epsilon, sweeps/paper or findings/stability")
    flags.add_job_flags(parser)
    parser.add_argument("--report", action="store_true", help="end by writing the tables and plots to report/")
    given, rest = parser.parse_known_args(words)
    config, grids = read_config(given.config)
    dotted = flags.dotted_flags(rest, ["config", "grid"])
    if not (grids or dotted["grid"] or config.tuning_rates or dotted["config"].get("tuning_rates")):
        raise UserError(f"{given.config} has no sweep. Add an axis such as --grid.epsilon=1,10, or set config.sweep.")
    axes = {name: [value] for name, value in dotted["config"].items()}
    axes |= {
        name: [part.strip() for part in value.split(",") if part.strip()] for name, value in dotted["grid"].items()
    }
    configs = expand(config, grids or [{}], axes)
    process.join_hosts(given)
    workdir = Workdir(hosts.from_leader(lambda: chosen_workdir(given.workdir, "sweep", configs)))
    search = RateSearch(configs, hosts.from_leader(lambda: stored_trials(given.workdir)))
    process.say(summary.sweep_opening(search.planned, search.trials, list_trials=given.dry_run))
    if given.dry_run:
        return
    process.say(f"Workdir  {workdir.location}")
    trials = as_stored(search.tuned_trials(workdir, process.say), workdir)
    results = run_job(trials, workdir, process.say)
    process.say(summary.sweep_closing(trials, results))
    if others := runs_beside(workdir, results):
        process.say(summary.total_with(others, results))
    if given.report and hosts.is_leader():
        from dptta_jax.reporting.page import write_report  # Matplotlib is slow to import

        process.say(f"\n{write_report([workdir.location])}")


if __name__ == "__main__":
    process.run_command(main)
