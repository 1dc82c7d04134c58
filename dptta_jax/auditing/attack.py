"""Scores a game's runs, and turns the scores into lower bounds on ε with jax-privacy's auditor."""

from typing import NamedTuple

import numpy as np

from dptta_jax.auditing.game import Game, player
from dptta_jax.auditing.recipe_game import play_recipe
from dptta_jax.config.recipe import ResolvedRecipe

SIGNIFICANCE = 0.01


class Finding(NamedTuple):
    runs: int  # scored, on each of the two streams
    accuracy: float  # of guessing the stream, in percent
    lower_bound: float  # Clopper-Pearson: assumes nothing, and cannot exceed about ln(runs)
    gdp_estimate: float  # also a lower confidence bound, if the mechanism is Gaussian


def runs_needed(recipe: ResolvedRecipe) -> int:
    """Enough for the GDP estimate's confidence interval to cost about a tenth of μ."""
    sigma = recipe.config.noise_multiplier or 0
    return int(np.clip(round((40 * sigma) ** 2, -3), 20_000, 200_000))


def attack(game: Game, recipe: ResolvedRecipe, runs: int) -> Finding:
    play = player(game, recipe, _with_practice(runs))
    return _finding(*(play(canary, recipe.hyper) for canary in game.canaries), runs=runs, delta=recipe.config.delta)


def attack_recipe(recipe: ResolvedRecipe, images: int, runs: int) -> Finding:
    return _finding(*play_recipe(recipe, images, _with_practice(runs)), runs=runs, delta=recipe.config.delta)


def _with_practice(runs: int) -> int:
    return runs + max(200, runs // 2)


def _finding(*streams: np.ndarray, runs: int, delta: float) -> Finding:
    """The attacker learns the best linear test from runs of its own. So it assumes nothing about the noise, and
    finds noise that is too small, or correlated or replayed in a way that lets it be subtracted.
    """
    from jax_privacy.auditing import CanaryScoreAuditor  # slow to import

    (first, second), practice = streams, len(streams[0]) - runs
    weights, threshold = _linear_test(first[:practice], second[:practice])
    held_in, held_out = ((seen[practice:] * weights).sum(1) - threshold for seen in (first, second))
    guesses = (1.0 * (held_in > 0), 1.0 * (held_out > 0))
    bound = CanaryScoreAuditor(held_in, held_out).epsilon_clopper_pearson(SIGNIFICANCE, delta)
    # The auditor's GDP estimate takes the absolute value of μ at every threshold, so it finds a large ε in the tails
    # of scores that hold no signal. So it gets the one threshold learnt above, and only if that beats chance.
    at_threshold = CanaryScoreAuditor(*guesses)
    beats_chance = at_threshold.epsilon_clopper_pearson(SIGNIFICANCE, delta) > 0
    estimate = at_threshold.epsilon_from_gdp(SIGNIFICANCE, delta) if beats_chance else 0.0
    return Finding(runs, 50 * float(guesses[0].mean() + 1 - guesses[1].mean()), float(bound), float(estimate))


def _linear_test(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, float]:
    """Fisher's discriminant, with a ridge for the directions that have no noise at all."""
    gap = first.mean(0) - second.mean(0)
    covariance = np.atleast_2d(np.cov(first, rowvar=False) + np.cov(second, rowvar=False))
    ridge = 1e-10 * (np.trace(covariance) + gap @ gap) or 1.0
    weights = np.linalg.solve(covariance + ridge * np.eye(len(gap)), gap)
    return weights, float(weights @ (first.mean(0) + second.mean(0)) / 2)
