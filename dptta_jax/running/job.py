"""Runs trials in a workdir, carrying on from whatever an earlier attempt left there."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from dptta_jax.errors import UserError
from dptta_jax.running import hosts
from dptta_jax.running.checkup import exported_tensors, on_check_data
from dptta_jax.running.loop import run_wave
from dptta_jax.running.publishing import publish, publish_check
from dptta_jax.running.source_pass import SourcePass
from dptta_jax.running.stopping import Stopped, stop_requests
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.running.tuning import write_winners
from dptta_jax.running.waves import Compiler, split_into_waves
from dptta_jax.screen import counted
from dptta_jax.storage import checkpoint, manifest
from dptta_jax.storage.checkpoint import Progress
from dptta_jax.storage.results import Results, is_finished, read_results
from dptta_jax.storage.workdir import Workdir


def run_job(trials: Sequence[Trial], workdir: Workdir, say: Callable[[str], None] = print) -> list[Results]:
    """Every host calls this with the same trials, and gets all their results."""
    _check_hosts_agree(trials)
    with contextlib.ExitStack() as stack:
        hosts.from_leader(lambda: stack.enter_context(workdir.locked()))
        finished, saved = hosts.from_leader(lambda: _survey(workdir, trials))
        by_name = {trial.name: trial for trial in trials}
        resumed = [[by_name[name] for name in saved.trials]] if saved else []
        started = {*finished, *(saved.trials if saved else ())}
        waves = resumed + split_into_waves([trial for trial in trials if trial.name not in started])
        if not waves:
            say(f"{workdir.location} is already finished. To run it again, use a new workdir.")
        elif saved or finished:
            where = f"step {saved.step}" if saved else "the next wave"
            where += f" of {waves[0][0].stream.steps}" * bool(saved and waves[0][0].config.predictions == "online")
            say(f"Resuming at {where}." + (f" {len(finished)} trials are finished." if finished else ""))

        compiler, stop = Compiler(), stack.enter_context(stop_requests())
        source = SourcePass(compiler, workdir, stop)
        for number, wave in enumerate(waves):
            if signal_number := hosts.largest(stop.signal_number)[0]:
                raise Stopped(signal_number)
            if len(trials) > 1:
                say(f"Wave {number + 1} of {len(waves)}: {counted(len(wave), 'trial')}")
            progress, adapted = run_wave(wave, compiler, workdir, None if number else saved, stop)
            source.run(wave)
            checks = [on_check_data(t, end.tensors, compiler.forward) for t, end in zip(wave, adapted, strict=True)]
            hosts.from_leader(functools.partial(_publish, workdir, wave, progress, adapted, source, checks))
        for name in finished:
            _check_again(workdir, by_name[name], compiler, say)
        results = hosts.from_leader(lambda: [read_results(workdir, trial.name) for trial in trials])
        hosts.from_leader(lambda: write_winners(workdir, results, say))
        return results


def as_stored(trials: Sequence[Trial], workdir: Workdir) -> list[Trial]:
    """A sweep's trials keep the folders that they have, and those that are added to it are numbered on from there."""
    stored = hosts.from_leader(lambda: manifest.stored_trials(workdir.location))
    numbers = itertools.count(len(stored))

    def name_of(trial: Trial) -> str:
        same = (name for name, before in stored.items() if name and not manifest.differences(before, trial.identity))
        return next(same, None) or re.sub(r"\d+", f"{next(numbers):03d}", trial.name, count=1)

    return [dataclasses.replace(trial, name=name_of(trial)) for trial in trials]


def _check_hosts_agree(trials: Sequence[Trial]) -> None:
    """Hosts with different files would put one image in several slots."""
    told = [[trial.identity, trial.config.source_limit, trial.check and trial.check.sha256] for trial in trials]
    own = hashlib.sha256(json.dumps(told).encode()).hexdigest()
    if hosts.largest(hosts.from_leader(lambda: own) != own)[0]:
        raise UserError("The hosts differ in their config, weights or data. Give each the same command and files.")


def _survey(workdir: Workdir, trials: Sequence[Trial]) -> tuple[list[str], Progress | None]:
    manifest.claim(workdir, {trial.name: trial.identity for trial in trials})
    finished = [trial.name for trial in trials if is_finished(workdir, trial.name)]
    return finished, checkpoint.unfinished_progress(workdir, [trial.name for trial in trials], finished)


def _publish(
    workdir: Workdir,
    wave: Sequence[Trial],
    progress: Progress,
    adapted: Sequence[Adapted],
    source: SourcePass,
    checks: Sequence[dict[str, Any] | None],
) -> None:
    with checkpoint.saved_outputs(workdir, progress) as files:
        for position, trial in enumerate(wave):
            if not is_finished(workdir, trial.name):
                chunks = functools.partial(checkpoint.read_outputs, files, position)
                rows = None if trial.config.mode == "source" else source.rows(trial)
                publish(workdir, trial, progress, chunks, adapted[position], rows, checks[position])
    checkpoint.discard(workdir)


def _check_again(workdir: Workdir, trial: Trial, compiler: Compiler, say: Callable[[str], None]) -> None:
    """Labels that come after a run need no second run, which would cost ε again."""
    if not trial.check:
        return
    results = hosts.from_leader(lambda: read_results(workdir, trial.name))
    if (results.get("comparison") or {}).get("data_sha256") == trial.check.sha256:
        return
    if (tensors := exported_tensors(workdir, trial)) is None:
        say(f"Note     check_data is not used: {trial.name or 'the run'} is finished, and has no model/ to check.")
        return
    check = on_check_data(trial, tensors, compiler.forward)
    hosts.from_leader(lambda: publish_check(workdir, trial, results, check))
