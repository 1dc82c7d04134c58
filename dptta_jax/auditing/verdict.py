"""What an audit's findings say of the claim."""

from dptta_jax.auditing.attack import SIGNIFICANCE, Finding
from dptta_jax.auditing.tails import EPSILON, TailFinding
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.privacy.accounting import epsilon_for
from dptta_jax.screen import aligned


def claimed_epsilon(recipe: ResolvedRecipe) -> float | None:
    """For one appearance, since that is what the games play."""
    return epsilon_for(recipe.privacy["noise_multiplier"], recipe.privacy["delta"]) if recipe.privacy else None


def is_violation(finding: Finding, claim: float | None) -> bool:
    return claim is not None and max(finding.lower_bound, finding.gdp_estimate) > claim


def is_refuted(findings: dict[str, Finding], claim: float | None, tails: TailFinding | None) -> bool:
    return any(is_violation(finding, claim) for finding in findings.values()) or bool(tails and tails.is_violation)


def describe(findings: dict[str, Finding], claim: float | None, tails: TailFinding | None = None) -> str:
    header = ["canaries", "runs", "guessed right", "ε lower bound", "ε GDP estimate", "ε claimed"]
    claimed = "none" if claim is None else f"{claim:.2f}"
    rows = [
        [
            name,
            f"2 × {found.runs:,}",
            f"{found.accuracy:.1f} %",
            f"{found.lower_bound:.2f}",
            f"{found.gdp_estimate:.2f}",
            claimed,
        ]
        for name, found in findings.items()
    ]
    if tails:
        rows.append(["the noise's tails", f"2 × {tails.runs:,}", "", f"{tails.lower_bound:.2f}", "", f"{EPSILON:.2f}"])
    if is_refuted(findings, claim, tails):
        verdict = "VIOLATION: the attack does better than the claimed ε allows."
    elif claim is not None:
        verdict = "Consistent with the claim. An audit can refute a guarantee, but not prove one."
    elif any(finding.lower_bound > 0 for finding in findings.values()):
        verdict = "LEAK: the parameters reveal which image was there. These settings claim no guarantee."
    else:
        verdict = "No leak was found. These settings claim no guarantee."
    return f"{aligned([header, *rows])}\n\nBoth bounds hold at {1 - SIGNIFICANCE:.0%} confidence. {verdict}"
