import jax
import numpy as np
import pytest

from dptta_jax import UserError, epsilon_for, sweep
from dptta_jax.running import batches, job
from dptta_jax.running.outputs import Outputs
from dptta_jax.running.waves import Compiler
from tests import helpers
from tests.helpers import results, run, run_sweep, weights
from tests.running.interruptions import signalled_at


@pytest.mark.parametrize("microbatch", [1, 32])  # trials in turn, and several at once
def test_each_trial_equals_its_single_run_and_one_decoding_serves_all(tmp_path, tiny, monkeypatch, microbatch):
    fields = tiny | {"noise_seed": 3, "export_model": True, "noise": "correlated", "microbatch": microbatch}
    loads, load_batches = [], batches.load_batches
    monkeypatch.setattr(
        batches, "load_batches", lambda *given, **named: loads.append(1) or load_batches(*given, **named)
    )
    trials = run_sweep(
        tmp_path / "sweep", fields, {"mode": "dp,plain", "epsilon": "1,5,10", "setting": "continual,episodic"}
    )
    assert len(trials) == 8  # ε means nothing to plain; 6 and 2 trials share 8 devices
    assert len(loads) == 2  # the other is for the source model
    for trial in (trials[0], trials[5], trials[7]):
        config = results(trial)["config"]
        run(tmp_path / trial.name, fields | {name: config[name] or 1 for name in ("mode", "epsilon", "setting")})
        helpers.assert_same_run(trial, tmp_path / trial.name, 1e-5)


def test_all_the_seeds_of_a_sweep_share_one_compilation(tmp_path, tiny, monkeypatch, caplog):
    monkeypatch.setattr(job, "Compiler", Compiler)
    with jax.log_compiles():
        assert len(run_sweep(tmp_path, tiny | {"noise": "correlated"}, {"seed": "0,1,2"})) == 3
    assert sum(record.getMessage().startswith("Compiling jit(step_trials)") for record in caplog.records) == 1


def test_one_step_is_left_in_flight_however_many_cohorts_there_are():
    class Summary:
        def block_until_ready(self):
            in_flight.remove(self)

    outputs, in_flight = Outputs([1] * 40, batch_size=8, steps=0), []
    for cohort in [*range(40)] * 2:
        in_flight.append(newest := Summary())
        outputs.add(cohort, newest)
        assert in_flight == [newest]


@pytest.mark.parametrize("noise_seed", [None, 1])
def test_rule_3_each_trial_has_its_own_noise(tmp_path, tiny, noise_seed):
    fields = tiny | {"export_model": True, "noise_seed": noise_seed, "learning_rate": 1e-4}
    trials = run_sweep(tmp_path, fields, {"noise_multiplier": "1000,1001,1002"})
    first, *others = map(weights, trials)
    assert all(np.abs(first - other).max() > 0.05 for other in others)  # shared noise would differ by a thousandth


def test_a_diverged_trial_is_marked_and_harms_no_other(tmp_path, tiny):
    fields = tiny | {"mode": "plain", "export_model": True}
    sound, diverged = run_sweep(tmp_path / "sweep", fields, {"learning_rate": "0.05,1e38"})
    assert (results(sound)["status"], results(diverged)["status"]) == ("finished", "diverged")
    run(tmp_path / "alone", fields)
    helpers.assert_same_run(sound, tmp_path / "alone", 1e-5)


def test_a_stopped_sweep_in_waves_repeats_no_finished_trial(tmp_path, tiny):
    fields, grid = tiny | {"trials_per_wave": 2}, {"epsilon": "1,2,3,4,5"}
    with signalled_at(8):
        run_sweep(tmp_path, fields, grid)
    finished = {path: path.read_bytes() for path in tmp_path.glob("trials/*/*")}
    assert len(finished) == 6  # two trials, with no model
    with signalled_at(5):  # four steps end the second wave, and the fifth starts the third
        run_sweep(tmp_path, fields, grid)
    assert len(run_sweep(tmp_path, fields, grid)) == 5 and all(
        path.read_bytes() == old for path, old in finished.items()
    )


def test_a_finished_sweep_takes_another_epsilon_and_states_the_new_total(tmp_path, tiny, capsys):
    run_sweep(tmp_path, tiny, {"epsilon": "1,10"})
    finished = {path: path.read_bytes() for path in tmp_path.glob("trials/*/*")}
    capsys.readouterr()
    trials = run_sweep(tmp_path, tiny, {"epsilon": "1,5,10"})
    assert all(path.read_bytes() == before for path, before in finished.items())
    assert [results(trial)["config"]["epsilon"] for trial in trials] == [1, 10, 5]
    total = epsilon_for((8.449358**-2 + 1.960098**-2 + 1.082174**-2) ** -0.5, 1e-6)
    assert f"compose to ε = {total:.1f}" in capsys.readouterr().out
    with pytest.raises(UserError, match="which is now left out"):
        run_sweep(tmp_path, tiny, {"epsilon": "5,10"})


def test_tuning_winners_become_presets(tmp_path, capsys):
    demo = {"data.limit": 256, "data.corruptions": "brightness", "data.source": "demo:tuning", "clip_norm": 0.1}
    trials = run_sweep(tmp_path, demo | {"noise_seed": 0}, {"learning_rate": "0,3,1000"})
    best = max(map(results, trials), key=lambda result: result["mean_top1"])["config"]
    recipe = helpers.plan({"presets": tmp_path / "presets.csv"}).recipe
    assert recipe.hyper[:2] == (best["learning_rate"], 0.1) and "No preset fits" not in recipe.choice.origin
    assert "flatters" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "count"), [("epsilon", 26), ("paper", 350), ("paper:auto", 400), ("tune", 24), ("demo_presets", 335)]
)
def test_a_dry_run_lists_the_trials_and_writes_nothing(tmp_path, capsys, name, count):
    sweep.main([f"--config=sweeps/{name}", "--dry_run", f"--workdir={tmp_path / 'no'}", "--config.data.limit=8"])
    assert capsys.readouterr().out.count("trials/") == count and not (tmp_path / "no").exists()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "no sweep"),
        ({"epsilon": "1,-1"}, "epsilon must"),
        ({"epsilom": "1"}, "Did you mean"),
        ({"seed": ""}, "no values"),
        ({"method.rho": "1"}, "no setting"),
    ],
)
def test_a_bad_grid_is_refused(tmp_path, tiny, grid, message):
    with pytest.raises(UserError, match=message):
        run_sweep(tmp_path, tiny, grid)


def test_the_source_model_runs_once_for_all_methods(tmp_path, tiny, capsys):
    run_sweep(tmp_path, tiny, {"mode": "source,plain", "method.name": "tent,sar,deyo"}, "--dry_run")
    assert "4 trials in 1 wave," in capsys.readouterr().out


def test_a_sweep_over_methods_can_be_narrowed_to_one_that_lacks_anothers_setting(capsys):
    sweep.main(["--config=demo_presets", "--config.method.name=sar", "--config.data.limit=8", "--dry_run"])
    assert "Sweep " in capsys.readouterr().out
