"""An engine's state as named arrays, for a run's checkpoint and for a saved `Adapter`."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dptta_jax.adapt.private_step import PrivateState
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.state import SOURCE, Cursor, Overlay, State, Tally
from dptta_jax.errors import UserError
from dptta_jax.trees import PyTree, map_named, named_leaves

Arrays = Mapping[str, np.ndarray]
_ABOUT = "phases.about"


def released_arrays(state: State) -> dict[str, np.ndarray]:
    """All that follows from releases. Pending images are in none of it, so `flush` first."""
    about = {"at": state.at, "tally": state.tally[1:], "reports": state.reports}
    models = {"kept": state.kept} | ({} if state.candidate is state.kept else {"candidate": state.candidate})
    phases = {name: vars(model) for name, model in models.items()} | {"query": state.query, "sum": state.tally.noised}
    arrays = named_leaves(_released_part(state.gradient) | {"phases": phases})
    text = np.frombuffer(json.dumps(about | {"models": list(models)}).encode(), np.uint8)
    return {name: np.asarray(leaf) for name, leaf in arrays.items()} | {_ABOUT: text}


def secret_arrays(state: State) -> dict[str, np.ndarray]:
    """The rest. `noise.*` may be used again only for an exact replay."""
    gradient = state.gradient.noise._asdict() if isinstance(state.gradient, PrivateState) else {}
    secret = {"noise": gradient | {"of_queries": state.key}, "pending": {"sum": state.total, "slots": state.pending}}
    return {name: np.asarray(leaf) for name, leaf in named_leaves(secret).items()}


def restored(engine: Engine, fresh: State, arrays: Arrays) -> State:
    """`fresh` is from `engine.start`. Its noise stays unless the arrays have their own."""
    state, programs = fresh, engine.gradient
    if programs:
        parts = _released_part(fresh.gradient)
        parts |= {"noise": fresh.gradient.noise} if "noise.key" in arrays else {}
        state = state._replace(gradient=fresh.gradient._replace(**programs.put(filled(parts, arrays))))
    if _ABOUT not in arrays:  # a lone gradient phase needs no more
        return state
    about = json.loads(arrays[_ABOUT].tobytes())

    def overlay(name: str) -> Overlay:
        tensors, learner = (_under(f"phases.{name}.{part}.", arrays) for part in ("tensors", "learner"))
        return Overlay(tensors, filled(fresh.gradient.learner, learner) if learner else None) if tensors else SOURCE

    models = [overlay(name) for name in about["models"]]
    state = state._replace(
        key=arrays.get("noise.of_queries", fresh.key),
        at=Cursor(*about["at"]),
        kept=models[0],
        candidate=models[-1],
        tally=Tally(arrays["phases.sum"], *about["tally"]),
        total=arrays.get("pending.sum"),
        pending=int(arrays.get("pending.slots", 0)),
        reports=tuple(about["reports"]),
    )
    like = engine.first_state(query, state) if (query := engine.query_of(state)) else ()
    return state._replace(query=filled({"phases": {"query": like}}, arrays)["phases"]["query"])


def filled(like: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """`like`, with the stored array of each leaf's name. An empty one need not be stored."""

    def stored(name: str, leaf: Any) -> np.ndarray:
        if np.size(leaf) and (name not in arrays or np.shape(arrays[name]) != np.shape(leaf)):
            raise UserError(f"The stored {name} does not fit this method and model. Give the same ones.")
        return np.asarray(arrays.get(name, leaf))

    return map_named(stored, like)


def _released_part(gradient: PyTree) -> dict[str, PyTree]:
    parts = {} if gradient is None else jax.device_get(gradient)._asdict()
    return {name: part for name, part in parts.items() if name != "noise"}


def _under(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
