"""Takes a recipe through its phases. A driver calls `gather` with images, and `close_batch` after each batch."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from dptta_jax.adapt.state import Hyper, Info, Learner
from dptta_jax.engine.gradient import GradientPrograms
from dptta_jax.engine.queries import Queries, released
from dptta_jax.engine.schedule import Round, schedule
from dptta_jax.engine.state import SOURCE, Arrivals, Cursor, Overlay, State, Tally, differing
from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Context, Release, Tensors
from dptta_jax.methods.phases import Query, Recipe
from dptta_jax.privacy import keys
from dptta_jax.privacy.repeats import content_cost
from dptta_jax.trees import PyTree


class Engine:
    """One trial's. Its state is the driver's to hold.

    Args:
        folder: the count of batches in a folder that is read again; None online.
        public_images: gives all those that a query may ask for.
    """

    def __init__(
        self,
        recipe: Recipe,
        hyper: Hyper,
        queries: Queries,
        gradient: GradientPrograms | None,
        public_images: Callable[[], np.ndarray],
        folder: int | None = None,
    ) -> None:
        self.recipe, self.forward, self.gradient, self._queries = recipe, queries.forward, gradient, queries
        self._hyper, self._public_images, self._is_online = hyper, public_images, folder is None
        self._rounds = schedule(recipe, self.forward.batch_size, folder)
        self._source, self._folder = self.forward.classifier.anatomy.tensors, folder
        self._placed_hyper, self._under = functools.cache(self._hyper_with), functools.lru_cache(2)(self._without_folds)

    def start(self, key: np.ndarray, model: Overlay = SOURCE) -> State:
        """`model` may be another recipe's. Its learner goes unless it fits this one's gradient phase."""
        gradient = self.gradient.init(key) if self.gradient else None
        if model.learner and jax.tree.map(np.shape, model.learner) != jax.tree.map(
            np.shape, gradient and gradient.learner
        ):
            model = Overlay(model.tensors)
        return self._begun(np.asarray(keys.split(key)[1]), gradient, 0, model)

    def reset(self, state: State) -> State:
        """Back to the source model. No noise is replayed."""
        gradient = self.gradient.reset(state.gradient) if self.gradient else None
        return self._begun(state.key, gradient, state.at.steps, SOURCE)

    def round_of(self, state: State) -> Round | None:
        """None once there is nothing more to learn."""
        return self._rounds[state.at.phase][state.at.round] if state.at.phase < len(self._rounds) else None

    def query_of(self, state: State) -> Query | None:
        work = self.recipe.phases[state.at.phase].work if self.round_of(state) else None
        return work if isinstance(work, Query) else None

    def is_in_gradient_phase(self, state: State) -> bool:
        return bool(self.round_of(state)) and not self.query_of(state)

    def kept(self, state: State) -> Overlay:
        """The model that predicts, and is exported."""
        return Overlay({**state.kept.tensors, **self._learnt(state)}) if self._is_live(state) else state.kept

    def gather(self, state: State, arrivals: Arrivals, answer: bool = True) -> tuple[State, Any]:
        """Takes in some of a batch; or in a gradient phase with no privacy, which needs them together, all of it.

        With `answer`, it gives their `Info` too, which has the kept model's logits.
        """
        info, pending = None, state.pending + arrivals.slots
        state = state._replace(by_content=arrivals.by_content or (state.by_content and state.pending > 0))
        arrivals = self.forward.decoded_once(arrivals, self._folder)
        seen_by = functools.cache(functools.partial(self.forward.seen, arrivals=arrivals))
        if query := self.query_of(state):
            total = self._queries.summed(query, state, arrivals, seen_by, self._hyper.seed)
            state = state._replace(total=total + (0 if state.total is None else state.total), pending=pending)
        elif self.gradient and self.round_of(state):
            params, hyper = self._under(state.candidate), self._hyper_of(state)
            if self.gradient.is_private:
                total = self.gradient.nothing if state.total is None else state.total
                given = (state.gradient.learner, params, hyper, np.int32(state.at.filled), total)
                total, info = self.gradient.gather(given, arrivals.load())
                state = state._replace(total=total, pending=pending)
            else:
                stepped, info = self.gradient.step(state.gradient, params, hyper, arrivals.load())
                state = state._replace(gradient=stepped)
        if answer and not self._is_live(state):
            logits = seen_by(state.kept).output.logits
            info = info._replace(logits=logits) if info else Info.without_gradients(logits)
        return state._replace(at=state.at._replace(filled=state.at.filled + arrivals.slots)), info

    def close_batch(self, state: State) -> State:
        """Takes the gradient phase's step, and ends the round if this was its last batch."""
        if self.gradient and self.gradient.is_private and self.is_in_gradient_phase(state):
            params, hyper = self._under(state.candidate), self._hyper_of(state)
            stepped = self.gradient.release(state.gradient, params, hyper, state.total)
            state = state._replace(gradient=stepped, total=None, pending=0)
        state = state._replace(at=state.at._replace(batch=state.at.batch + 1, filled=0, steps=state.at.steps + 1))
        return self._after_round(state) if (now := self.round_of(state)) and state.at.batch == now.length else state

    def flush(self, state: State) -> State:
        """Releases what has been gathered: as a padded step, or as a part of a query's round, with noise of its own."""
        if not state.pending:
            return state
        if not self.query_of(state):
            return self.close_batch(state)
        noised, noise, key = released(state.total, state.pending, state.key, self._multiplier(state))
        tally = Tally(state.tally.noised + noised, state.tally.variance + noise**2, state.tally.slots + state.pending)
        return state._replace(key=key, tally=tally, total=None, pending=0)

    def context(self, state: State) -> Context:
        classifier = self.forward.classifier
        source, named = self._source, zip(self.recipe.names, state.reports, strict=True)

        def predict(images: np.ndarray, tensors: Tensors | None = None) -> Any:
            return self.forward.predict(images, {**state.candidate.tensors, **self._checked(tensors or {})})

        return Context(
            classifier.anatomy,
            classifier.num_classes,
            {**source, **state.candidate.tensors},
            {**source, **state.kept.tensors},
            {name: report for name, report in named if report["outcome"] != "not reached"},
            lambda count: self._public_images()[:count],
            predict,
        )

    def first_state(self, query: Query, state: State) -> PyTree:
        return _on_host(query.init(self.context(state))) if query.init else self._queries.zeros(query)

    def _begun(self, key: np.ndarray, gradient: PyTree, steps: int, model: Overlay) -> State:
        reports = tuple(phase | {"outcome": "not reached", "times_kept": 0} for phase in self.recipe.outline())
        return self._at_next_work(State(key, gradient, Cursor(steps=steps), model, model, reports=reports))

    def _after_round(self, state: State) -> State:
        if query := self.query_of(state):
            total, variance, slots = (state := self.flush(state)).tally
            mean = self._queries.shaped(query, state.query, total * query.clip_norm / slots)
            release = Release(mean, math.sqrt(variance) * query.clip_norm / slots, slots)
            updated = _on_host(query.update(state.query, release, self.context(state)))
            if jax.tree.map(np.shape, updated) != jax.tree.map(np.shape, state.query):
                raise UserError("A query's update must give a state with the structure and the shapes of its init.")
            state = state._replace(query=updated)
        elif self.gradient and not self._is_online:
            state = state._replace(gradient=self.gradient.in_a_new_epoch(state.gradient))  # an epoch is one reading
        if state.at.round + 1 < len(self._rounds[state.at.phase]) and not (query and query.done(state.query)):
            return state._replace(at=state.at._replace(round=state.at.round + 1, batch=0), tally=Tally())
        return self._at_next_work(self._after_phase(state))

    def _at_next_work(self, state: State) -> State:
        """Begins the first phase from here on that has images to read. Online, the last is followed by the first."""
        phases = self.recipe.phases
        for _ in phases:
            if state.at.phase == len(phases):
                if not self._is_online:
                    return state
                state = state._replace(at=state.at._replace(phase=0))
            phase = phases[state.at.phase]
            is_idle = phase.is_check and state.candidate is state.kept
            if is_idle or (phase.when and not phase.when(self.context(state))):
                state = _advanced(_settled(state, False) if phase.is_check else state, {"outcome": "skipped"})
                continue
            state = self._with_candidate(state, {name: self._source[name] for name in phase.afresh})
            if isinstance(phase.work, Query):
                state = state._replace(query=self.first_state(phase.work, state))
                if not phase.work.done(state.query):
                    return state
                state = self._after_phase(state)
            else:
                assert self.gradient is not None
                if phase.carries_on and state.gradient.learner.steps:
                    return state
                return state._replace(gradient=self.gradient.starting_from(state.candidate, state.gradient))
        return state._replace(at=state.at._replace(phase=len(phases)))

    def _after_phase(self, state: State) -> State:
        query, before = self.query_of(state), state.candidate
        if query:
            proposed = self._checked(query.propose(state.query, self.context(state))) if query.propose else {}
        else:
            proposed = jax.device_get(self._learnt(state))
        state = self._with_candidate(state, proposed, None if query else jax.device_get(state.gradient.learner))
        report = _as_json(query.report(state.query)) if query else {}
        waits = state.candidate is not before or bool(query and query.keep)
        ended = _advanced(state, report | {"outcome": "awaiting a check" if waits else "no change"})
        if not (query and query.keep):
            return ended if self._check_follows(state) else _settled(ended, True)
        verdict = query.keep(state.query)
        return (
            _settled(ended._replace(kept=SOURCE), False) if str(verdict) == "source" else _settled(ended, bool(verdict))
        )

    def _with_candidate(self, state: State, tensors: Tensors, learner: Learner | None = None) -> State:
        """With these tensors laid over it. It stays the same object if they change nothing."""
        candidate = state.candidate
        if not differing(tensors, {**self._source, **candidate.tensors}):
            return state
        laid_over = differing({**candidate.tensors, **tensors}, self._source)
        return state._replace(candidate=Overlay(laid_over, learner or candidate.learner) if laid_over else SOURCE)

    def _check_follows(self, state: State) -> bool:
        return any(phase.is_check for phase in self.recipe.phases[state.at.phase :])

    def _is_live(self, state: State) -> bool:
        """Whether each gradient step changes the kept model at once."""
        return self.is_in_gradient_phase(state) and not self._check_follows(state)

    def _learnt(self, state: State) -> Tensors:
        assert self.gradient is not None
        return self.gradient.tensors(self._under(state.candidate), state.gradient.learner)

    def _without_folds(self, overlay: Overlay) -> PyTree:
        """A statistic folds into the source's tensor, and not again into what it made of that the last time."""
        assert self.gradient is not None
        own = self.gradient.tensors(self.forward.params(SOURCE), overlay.learner) if overlay.learner else {}
        return self.forward.laid_over({name: value for name, value in overlay.tensors.items() if name not in own})

    def _multiplier(self, state: State) -> float:
        planned = self._hyper.noise_multiplier * self._rounds[state.at.phase][state.at.round].noise
        return float(planned * self._content_cost(state))

    def _content_cost(self, state: State) -> float:
        """The factor on this sum's noise. A picture's terms in two slots cancel unless they read the slots' keys."""
        if not state.by_content:
            return 1.0
        if query := self.query_of(state):
            return content_cost(not self._queries.is_random(query, state.query))
        assert self.gradient is not None
        return content_cost(self.gradient.terms_cancel)

    def _hyper_of(self, state: State) -> Hyper:
        return self._placed_hyper(self._multiplier(state), self._content_cost(state))

    def _hyper_with(self, multiplier: float, cost: float) -> Hyper:
        """η was chosen for the noise without that cost, so it shrinks to leave as much noise in θ."""
        assert self.gradient is not None
        hyper = self._hyper._replace(noise_multiplier=multiplier, learning_rate=self._hyper.learning_rate / cost)
        return self.gradient.put(hyper.as_arrays())

    def _checked(self, tensors: Tensors) -> dict[str, np.ndarray]:
        source = self._source
        for name, tensor in tensors.items():
            if name not in source or np.shape(tensor) != np.shape(source[name]):
                has = f"its shape is {np.shape(source[name])}" if name in source else "the model has none of that name"
                raise UserError(f"A query gives a tensor {name} of shape {np.shape(tensor)}, but {has}.")
        return {name: np.array(tensor, np.float32) for name, tensor in tensors.items()}


def _advanced(state: State, report: dict[str, Any]) -> State:
    """At the start of the next phase, with this one's report."""
    reports, number = list(state.reports), state.at.phase
    lasting = {key: reports[number][key] for key in ("name", "rounds", "share", "images", "times_kept")}
    reports[number] = lasting | report | lasting
    return state._replace(at=Cursor(number + 1, steps=state.at.steps), query=(), tally=Tally(), reports=tuple(reports))


def _settled(state: State, keep: bool) -> State:
    """With the candidate kept, or dropped."""

    def settled(report: dict[str, Any]) -> dict[str, Any]:
        verdict = {"outcome": "kept" if keep else "dropped", "times_kept": report["times_kept"] + keep}
        return report | verdict if report["outcome"] == "awaiting a check" else report

    model = state.candidate if keep else state.kept
    return state._replace(kept=model, candidate=model, reports=tuple(map(settled, state.reports)))


def _on_host(state: PyTree) -> PyTree:
    """As arrays, so that a state is the same after it has been stored."""
    return jax.tree.map(np.array, state)


def _as_json(report: Mapping[str, Any]) -> dict[str, Any]:
    text = json.dumps(dict(report), default=lambda array: np.asarray(array).tolist())
    return json.loads(text, parse_constant=lambda _: None)
