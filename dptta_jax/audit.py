"""Attacks the update path with canaries, and prints the empirical lower bound on ε beside the claimed one.

    python -m dptta_jax.audit --config=tent --config.noise=correlated

It exits with 1 if the attack refutes the claim.
"""

import sys

from dptta_jax.auditing import verdict
from dptta_jax.auditing.attack import attack, attack_recipe, runs_needed
from dptta_jax.auditing.canaries import image_game, worst_case_game
from dptta_jax.auditing.tails import MOST_RUNS, attack_tails
from dptta_jax.cli import flags, process
from dptta_jax.cli.summary import run_opening
from dptta_jax.config.budget import episodes
from dptta_jax.errors import UserError
from dptta_jax.models.hub import DEMO_MODEL
from dptta_jax.running.plan import plan_trials


def main(words: list[str]) -> None:
    parser = flags.config_parser("audit", __doc__, "tent")
    parser.add_argument("--runs", type=int, help="scored runs on each stream, worst-case canaries (default: by σ)")
    parser.add_argument("--image_runs", type=int, help="the same for real images (default: 4000 on the demo, else 0)")
    given, rest = parser.parse_known_args(words)
    if (given.runs is not None and given.runs < 100) or (given.image_runs and given.image_runs < 100):
        raise UserError("An audit needs 100 runs or more. Use --image_runs=0 to leave the real images out.")
    [trial] = plan_trials([flags.single_config(given.config, rest)], sweep=False)
    process.say(run_opening(trial) + "\n")
    recipe, on_demo = trial.recipe, trial.config.model == DEMO_MODEL
    runs = given.runs or runs_needed(recipe)
    findings = {}
    if recipe.method:  # its step alone, as if that had the whole budget
        findings["worst case"] = attack(worst_case_game(recipe, trial.classifier.num_classes), recipe, runs)
        if image_runs := (4000 * on_demo if given.image_runs is None else given.image_runs):
            findings["real images"] = attack(image_game(trial), recipe, image_runs)
    if recipe.phases and not recipe.is_one_pass:
        findings["the whole recipe"] = attack_recipe(
            recipe, trial.stream.images // len(episodes(trial.stream, trial.config.setting)), runs
        )
    claim = verdict.claimed_epsilon(recipe)
    tails = None if claim is None else attack_tails(min(MOST_RUNS, 256 * runs))  # its runs cost far less
    process.say(verdict.describe(findings, claim, tails))
    sys.exit(int(verdict.is_refuted(findings, claim, tails)))


if __name__ == "__main__":
    process.run_command(main)
