"""A recipe: a sequence of phases under one ε. A phase is a forward-only query, or a gradient method."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Context, Observation, Release, Tensors
from dptta_jax.methods.records import Method, Objective
from dptta_jax.privacy.checks import CLIP_NORMS
from dptta_jax.trees import PyTree

F = TypeVar("F", bound=Callable[..., Any])
Verdict = bool | Literal["source"]


@dataclasses.dataclass(frozen=True)
class Query:
    """Gathers a statistic over many images with no gradient, and releases it once a round.

    Only `measure` sees an image. All the other functions run on the host, and read public and released values alone.
    The state is a pytree of arrays, whose shapes must not change after `init`.

    Attributes:
        measure: `measure(state, observation)` gives one image's arrays, in JAX. Together they are clipped to
            `clip_norm`. Queries with the same function share one compiled program.
        update: `update(state, release, context)` gives the state after a round. By default that is the release's mean.
        init: `init(context)` gives the first state. None: zeros, shaped like a measure.
        propose: `propose(state, context)` gives tensors by name, which are laid over the candidate model.
        keep: `keep(state)` makes the query a check. It says whether the candidate replaces the kept model, or is
            dropped; or with "source", that both go. A check is skipped when the two are the same.
        done: `done(state)` is asked before each round, the first too. True skips the rest, whose budget is not spent.
        report: `report(state)` gives a dict for `results.json`. Its `note`, if it has one, is shown on the screen.
    """

    measure: Callable[[PyTree, Observation], PyTree]
    update: Callable[[PyTree, Release, Context], PyTree] = lambda state, release, context: release.mean
    init: Callable[[Context], PyTree] | None = None
    propose: Callable[[PyTree, Context], Tensors] | None = None
    keep: Callable[[PyTree], Verdict] | None = None
    done: Callable[[PyTree], bool] = lambda state: False
    report: Callable[[PyTree], Mapping[str, Any]] = lambda state: {}
    clip_norm: float = 1.0

    def __post_init__(self) -> None:
        if not CLIP_NORMS[0] < self.clip_norm < CLIP_NORMS[1]:
            raise UserError(f"A Query needs a clip_norm from {CLIP_NORMS[0]} to {CLIP_NORMS[1]}, not {self.clip_norm}.")


@dataclasses.dataclass(frozen=True)
class Phase:
    """Rounds of one query, or passes of one gradient method.

    Attributes:
        rounds: how many. Or one weight for each, if they are to have unequal parts of the phase's budget.
        share: the phase's part of the budget μ², relative to the other phases'.
        images: how many a round reads, rounded up to whole batches. On a folder, rounds take turns through it, and an
            image pays only for those that read it; None is all. Online, a round takes that many of the next arrivals;
            None is one batch, or for a gradient method that is the only phase, the whole stream.
        name: what the screen and `results.json` call it.
        when: `when(context)` says whether it runs, from what earlier phases released.
        afresh: the names of tensors that it puts back to the source's in the candidate, before it begins.
        carries_on: online, a gradient method goes on from where it was, also when a check has dropped its proposal.
    """

    work: Query | Method | Objective
    rounds: int | Sequence[float] = 1
    share: float = 1.0
    images: int | None = None
    name: str = ""
    when: Callable[[Context], bool] | None = None
    afresh: Sequence[str] = ()
    carries_on: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.work, Objective):
            object.__setattr__(self, "work", Method(self.work))
        if not isinstance(self.work, Query | Method):
            raise UserError(f"A Phase's work must be a Query or an Objective, not a {type(self.work).__name__}.")
        numbers = (*self.weights, self.share, 1 if self.images is None else self.images)
        if not (self.weights and all(0 < number < float("inf") for number in numbers)):
            raise UserError("A Phase's rounds, share and images must all be above 0.")

    @property
    def weights(self) -> tuple[float, ...]:
        """Of the rounds."""
        return tuple(map(float, self.rounds)) if isinstance(self.rounds, Sequence) else (1.0,) * self.rounds

    @property
    def is_check(self) -> bool:
        return isinstance(self.work, Query) and self.work.keep is not None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Phases that run in turn: once on a folder, and over and over on an online stream.

    Each phase works on the candidate model. Predictions and exports are the kept model's. The candidate is kept when
    a check accepts it, or at once if no check follows.

    Attributes:
        phases: at most one of them has a gradient, since the config has one step size. With none, nothing adapts.
        fields: values for config fields that the user has left unset.
        notes: what the user should know before the run.
    """

    phases: Sequence[Phase]
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not all(isinstance(phase, Phase) for phase in self.phases):
            raise UserError("A Recipe takes a list of phases, as in Recipe([Phase(query, rounds=3)]).")
        if sum(isinstance(phase.work, Method) for phase in self.phases) > 1:
            raise UserError("A Recipe can have one gradient phase. For several passes, give that phase rounds.")

    @property
    def method(self) -> Method | None:
        """That of the gradient phase."""
        return next((phase.work for phase in self.phases if isinstance(phase.work, Method)), None)

    @property
    def has_queries(self) -> bool:
        return any(isinstance(phase.work, Query) for phase in self.phases)

    def with_method(self, method: Method) -> "Recipe":
        phases = [dataclasses.replace(p, work=method) if isinstance(p.work, Method) else p for p in self.phases]
        return dataclasses.replace(self, phases=phases)

    @property
    def shares(self) -> list[float]:
        """Of μ², for each phase. They add up to 1."""
        return [phase.share / sum(other.share for other in self.phases) for phase in self.phases]

    @property
    def names(self) -> list[str]:
        kinds = ("check" if p.is_check else "query" if isinstance(p.work, Query) else "gradient" for p in self.phases)
        return [phase.name or kind for phase, kind in zip(self.phases, kinds, strict=True)]

    def outline(self) -> list[dict[str, Any]]:
        """What is stored of it, so that a run or an `Adapter` carries on only under the same phases."""
        return [
            {"name": name, "rounds": len(phase.weights), "share": round(share, 6), "images": phase.images}
            for phase, name, share in zip(self.phases, self.names, self.shares, strict=True)
        ]


def declare(version: int = 1, **defaults: Any) -> Callable[[F], F]:
    """Gives a recipe's function a version, and its own defaults for an `Adapter`'s options.

    Raise the version when the phases change. A stored run or `Adapter` asks for the one that it began with, as
    `facts.version`.
    """

    def declared(function: F) -> F:
        vars(function).update(version=version, defaults=defaults)
        return function

    return declared
