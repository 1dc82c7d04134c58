"""What several runs cost together: side by side, or as the stages of one model's history."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dptta_jax.privacy.accounting import composed_epsilon
from dptta_jax.privacy.statement import adjacency, rounded_up

Statement = Mapping[str, Any] | None  # None for a run with no guarantee


def total_epsilon(statements: Iterable[Statement], delta: float | None = None) -> float:
    """The ε of releasing several runs, for a record that was in all of them. Their μ² add, so it is exact.

    Each statement counts with its model's whole history. A stage that several began from counts once.

    >>> import dptta_jax
    >>> days = [dptta_jax.Adapter(model="demo", epsilon=1).privacy] * 7
    >>> round(total_epsilon(days), 2)
    2.89

    Args:
        statements: `Adapter.privacy`, or a loaded `results.json` or `privacy.json`. None, which is a run
            with no guarantee, makes the total infinite.
        delta: by default the smallest of the statements' own.
    """
    statements = [statements] if isinstance(statements, Mapping) else list(statements)
    if not all(one is None or (isinstance(one, Mapping) and one.keys() & {"mu", "privacy"}) for one in statements):
        raise ValueError("Give privacy statements: Adapter.privacy, or a loaded privacy.json or results.json.")
    distinct = {
        (place, stage.get("weights_sha256") or number): stage["privacy"]
        for number, statement in enumerate(statements)
        for place, stage in enumerate(_stages_of(statement))
    }
    private = [statement for statement in distinct.values() if statement]
    if len(private) < len(distinct):
        return math.inf
    if not private:
        return 0.0
    delta = min(statement["delta"] for statement in private) if delta is None else delta
    return composed_epsilon([2 / statement["mu"] for statement in private], delta)


def _stages_of(statement: Statement) -> Sequence[Mapping[str, Any]]:
    if statement and "history" in statement:
        return statement["history"]["stages"]
    return [statement if statement and "privacy" in statement else {"privacy": statement}]


def whole_statement(history: Mapping[str, Any]) -> dict[str, Any] | None:
    """The statement of a model with this history, for a record that may have been in every stage."""
    statements, epsilon, delta = (
        [s["privacy"] for s in history["stages"]],
        history["epsilon_in_all_stages"],
        history["delta"],
    )
    if epsilon is None or len(statements) < 2:
        return None if epsilon is None or not statements else statements[0]
    totals = {"epsilon": epsilon, "delta": delta, "epsilon_per_image": epsilon}
    totals["mu"] = math.hypot(*(statement["mu"] for statement in statements))
    if any(statement.get("mu_per_photo") for statement in statements):
        mu = math.hypot(*(statement.get("mu_per_photo") or statement["mu"] for statement in statements))
        totals |= {"mu_per_photo": mu, "epsilon_per_photo": composed_epsilon([2 / mu], delta)}
    units = {statement["unit"] for statement in statements}
    totals["unit"] = units.pop() if len(units) == 1 else "image"  # every unit holds an image
    conditions = dict.fromkeys(one["adjacency"].removeprefix(adjacency(one["unit"])) for one in statements)
    totals["adjacency"] = adjacency(totals["unit"]) + "".join(conditions)
    caveats = dict.fromkeys(caveat for statement in statements for caveat in statement.get("caveats", ()))
    return statements[-1] | totals | {"caveats": list(caveats), "history": history}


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
    if any(stage.get("weights_replaced") for stage in stages):
        return (
            "The source model's weights are not those that its privacy.json is about, so the model has no guarantee, "
            "whatever ε a stage has."
        )
    times = "once" if len(stages) == 1 else f"{len(stages)} times"
    if history["epsilon_in_all_stages"] is None:
        exposed = ", ".join(str(number) for number, stage in enumerate(stages, 1) if not stage["privacy"])
        return (
            f"The model has been adapted {times}, and stage {exposed} had no guarantee: "
            "it may reveal any image that was in such a stage, whatever ε the others have."
        )
    return (
        f"The model has been adapted {times}. At δ = {history['delta']:g}, ε is "
        f"{rounded_up(history['epsilon_in_one_stage'])} for a record that was in one stage, and "
        f"{rounded_up(history['epsilon_in_all_stages'])} for one that was in all."
    )
