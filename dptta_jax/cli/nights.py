"""The command with `--state`."""

import contextlib
import datetime
from typing import Any

from dptta_jax.cli import process, summary
from dptta_jax.cli.workdirs import chosen_workdir
from dptta_jax.config.schema import Config
from dptta_jax.errors import NoImages, UserError
from dptta_jax.nightly import publishing
from dptta_jax.nightly.night import Night
from dptta_jax.nightly.settings import MODEL
from dptta_jax.screen import counted, labelled
from dptta_jax.serving.saved import FILE
from dptta_jax.storage.export_folder import files_to_replace
from dptta_jax.storage.workdir import Busy, Workdir


def run_night(config: Config, location: str, given_workdir: str | None, dry_run: bool) -> None:
    location = chosen_workdir(location, "", [config], "state").rstrip("/")
    state, nights = Workdir(location), Workdir(f"{location}/nights")
    dated = f"{nights.location}/{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"
    workdir = Workdir(chosen_workdir(given_workdir or dated, "", [config]))
    publishing.check_replaceable(workdir)
    files_to_replace(state, MODEL)
    with contextlib.ExitStack() as stack:
        try:
            if not dry_run:
                stack.enter_context(nights.locked())  # before the save is read, so that no job begins from a stale one
            night = Night(config, state)
        except Busy:
            raise UserError(f"Another job is using the state {location}. Run this one when it has ended.") from None
        except NoImages as error:
            if not state.exists(FILE):
                raise
            process.say(f"Nothing to do tonight, and {location} is as it was. {error}")
            return
        process.say(summary.run_opening(night.trial, with_steps=night.trial.recipe.is_one_pass))
        process.say(f"State    {location}, which learns once {night.fewest:,} new pictures have come")
        if dry_run:
            return
        process.say(f"Workdir  {workdir.location}")
        model, told = night.run()
        homes = [location, *[workdir.location.rstrip("/")] * bool(given_workdir and config.export_model is not False)]
        for home in homes:
            model.export(f"{home}/{MODEL}")
        results = publishing.publish(workdir, night.trial, model, told, process.say)
    process.say(_tonight(told, f"{location}/{MODEL}", config.max_appearances))
    process.say(summary.run_closing(results, workdir.location))


def _tonight(told: dict[str, Any], model: str, limit: int) -> str:
    found = [counted(told["new"], "new picture")]
    found += [f"{told['known']:,} that had come before"] * bool(told["known"])
    found += [f"{told['past_limit']:,} past max_appearances={limit}, which are only predicted"] * bool(
        told["past_limit"]
    )
    lines = [f"{'; '.join(found)}."]
    if told["learnt"]:
        is_kept = not told["phases"] or any(phase["outcome"] == "kept" for phase in told["phases"])
        lines.append(f"It adapted to {counted(told['learnt'], 'image')}{', and kept no change' * (not is_kept)}.")
    lines.append(f"The next release needs {told['fewest']:,} pictures, and has {told['waiting']:,} so far.")
    whole = f"is adapted, and {counted(told['learnt_in_all'], 'image')} were read over all nights"
    return "\n".join(
        [
            labelled("Tonight", *lines),
            *(labelled("Note", note) for note in told["notes"]),
            labelled("Export", f"{model} {whole if told['is_adapted'] else 'is still the source model'}."),
        ]
    )
