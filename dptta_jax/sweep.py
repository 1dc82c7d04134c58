"""Runs a grid of trials together, over any config fields.

    python -m dptta_jax.sweep --config=sweeps/epsilon --workdir=runs/eps
    python -m dptta_jax.sweep --config=tent --grid.epsilon=1,5,10 --grid.seed=0,1,2

--grid.FIELD=A,B sweeps a field, and --config.FIELD=A fixes one, whatever the config file's own grid says of it.
"""

from dptta_jax.cli import flags, process
from dptta_jax.errors import UserError
from dptta_jax.experiment import hosts, summary
from dptta_jax.experiment.config import read_config
from dptta_jax.experiment.grid import expand
from dptta_jax.experiment.job import run_job
from dptta_jax.experiment.plan import plan_trials
from dptta_jax.experiment.workdir import Workdir


def main(words: list[str]) -> None:
    parser = flags.config_parser("sweep", __doc__, "sweeps/epsilon, sweeps/paper or sweeps/tune")
    flags.add_job_flags(parser)
    given, rest = parser.parse_known_args(words)
    settings, grids = read_config(given.config)
    dotted = flags.dotted_flags(rest, ["config", "grid"])
    if not grids and not dotted["grid"]:
        raise UserError(f"{given.config} has no sweep. Add an axis such as --grid.epsilon=1,10, or set config.sweep.")
    axes = {name: [value] for name, value in dotted["config"].items()}
    axes |= {
        name: [part.strip() for part in value.split(",") if part.strip()] for name, value in dotted["grid"].items()
    }
    all_settings = expand(settings, grids or [{}], axes)
    process.join_hosts(given)
    trials = plan_trials(all_settings, sweep=True)
    process.say(summary.sweep_opening(trials, list_trials=given.dry_run))
    if given.dry_run:
        return
    workdir = Workdir(given.workdir or hosts.from_leader(lambda: flags.new_workdir("sweep")))
    process.say(f"Workdir  {workdir.location}")
    process.say(summary.sweep_closing(trials, run_job(trials, workdir, process.say)))


if __name__ == "__main__":
    process.run_command(main)
