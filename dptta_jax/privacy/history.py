"""What several runs cost together: side by side, or as the stages of one model's history."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dptta_jax.privacy.accounting import composed_epsilon

Statement = Mapping[str, Any] | None  # None for a run with no guarantee


def total_epsilon(statements: Iterable[Statement], delta: float | None = None) -> float:
    """The ε of releasing several runs, for a record that was in all of them. Their μ² add, so it is exact.

    Each statement counts for its own run alone, without its `history`.

    >>> import dptta_jax
    >>> days = [dptta_jax.Adapter(model="demo", epsilon=1).privacy] * 7
    >>> round(total_epsilon(days), 2)
    2.89

    Args:
        statements: `Adapter.privacy`, or the `privacy` of a `results.json` or `privacy.json`. None, which is a run
            with no guarantee, makes the total infinite.
        delta: by default the smallest of the statements' own.
    """
    statements = list(statements)
    if not all(statement is None or (isinstance(statement, Mapping) and "mu" in statement) for statement in statements):
        raise ValueError("Give privacy statements: Adapter.privacy, or the `privacy` key of results.json.")
    private = [statement for statement in statements if statement]
    if len(private) < len(statements):
        return math.inf
    if not private:
        return 0.0
    delta = min(statement["delta"] for statement in private) if delta is None else delta
    return composed_epsilon([2 / statement["mu"] for statement in private], delta)


def history_of(stages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`stages` are oldest first, each with its `privacy`. A total is None where there is no guarantee."""
    statements = [stage["privacy"] for stage in stages]
    delta = min((statement["delta"] for statement in statements if statement), default=None)
    one, every = max((total_epsilon([s], delta) for s in statements), default=0.0), total_epsilon(statements, delta)
    totals = {"epsilon_in_one_stage": one, "epsilon_in_all_stages": every}
    finite = {name: total if math.isfinite(total) else None for name, total in totals.items()}
    return {"stages": list(stages), "delta": delta} | finite


def describe_history(history: Mapping[str, Any]) -> str:
    stages = history["stages"]
    if history["epsilon_in_all_stages"] is None:
        exposed = ", ".join(str(number) for number, stage in enumerate(stages, 1) if not stage["privacy"])
        return (
            f"The model has been adapted {len(stages)} times, and stage {exposed} had no guarantee: "
            "it may reveal any image that was in such a stage, whatever ε the others have."
        )
    caveats = dict.fromkeys(caveat for stage in stages[:-1] for caveat in stage["privacy"].get("caveats", ()))
    return (
        f"The model has been adapted {len(stages)} times. At δ = {history['delta']:g}, ε is "
        f"{history['epsilon_in_one_stage']:.4g} for a record that was in one stage, and "
        f"{history['epsilon_in_all_stages']:.4g} for one that was in all."
    ) + "".join(f" Of an earlier stage: {caveat}" for caveat in caveats)
