"""A classifier to adapt: a checkpoint with the classes in play, or a user's own `predict`."""

import dataclasses
import fnmatch
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.adapt.network import Network, Predict
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.errors import UserError, listed
from dptta_jax.methods.inputs import Anatomy
from dptta_jax.methods.records import Objective
from dptta_jax.models.architectures.interface import NO_TOKENS
from dptta_jax.models.hub import CONFIG
from dptta_jax.models.model import Model
from dptta_jax.trees import PyTree, named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    predict: Predict
    params: PyTree = dataclasses.field(repr=False)
    image: Any  # the shape and type of one, as `predict` takes it. None until a user's own has been given an image
    num_classes: int  # in play
    anatomy: Anatomy = dataclasses.field(default_factory=Anatomy)
    model: Model | None = None  # None for a user's own `predict`
    classes: tuple[int, ...] | None = None  # None for all of the model's
    _found: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "anatomy", dataclasses.replace(self.anatomy, tensors=named_leaves(self.params)))

    @classmethod
    def of(cls, model: Model, classes: tuple[int, ...] | None = None) -> "Classifier":
        inputs, count = model.layout.inputs, len(classes or range(model.num_classes))
        image = jax.ShapeDtypeStruct(inputs.shape, np.uint8)
        anatomy = Anatomy({}, model.stem, model.head, inputs.mean, inputs.std, classes, lambda: model.batch_norms)
        return cls(model.predictor(classes), model.params, image, count, anatomy, model, classes)

    def with_backward_tokens(self, share: float | None) -> "Classifier":
        if share is None:
            return self
        if self.model is None:
            raise UserError(NO_TOKENS)
        layout = dataclasses.replace(self.model.layout, spec=self.model.layout.spec.with_backward_tokens(share))
        return Classifier.of(dataclasses.replace(self.model, layout=layout), self.classes)

    def once(self, method: Hashable, purpose: Hashable, find: Callable[[], Any]) -> Any:
        """What `find` gives for this method, kept for as long as the classifier is: a sweep asks many times."""
        if (method, purpose) not in self._found:
            self._found[method, purpose] = find()
        return self._found[method, purpose]

    def network(self, objective: Objective) -> Network:
        def made() -> Network:
            names = chosen_tensors(objective, self.params, self.model)
            return Network.of(self.predict, self.params, names, self.anatomy)

        return self.once((objective.tensors, objective.adapts), "network", made)


def class_index(model: Model) -> ClassIndex:
    from_transformers = "model_type" in model.layout.files.get(CONFIG, {})  # its data sets sort as text
    return ClassIndex(model.num_classes, model.layout.label_names, sorting="torchvision" if from_transformers else None)


def with_class_names(model: Model, index: ClassIndex) -> Model:
    """For an export, whose settings then have the names that the user gave."""
    if index.names == class_index(model).names:
        return model
    config, names = model.layout.files[CONFIG], index.names
    if "model_type" not in config:
        config = config | {"label_names": names}
    elif model.layout.spec.outputs > 1:  # transformers sizes the head by its labels
        config = config | {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
    layout = dataclasses.replace(model.layout, files=model.layout.files | {CONFIG: config})
    return dataclasses.replace(model, layout=layout)


def chosen_tensors(objective: Objective, params: PyTree, model: Model | None) -> list[str]:
    """The names that `objective.tensors` stands for: a list of groups, names and patterns."""
    leaves, groups = named_leaves(params), {}
    adaptable = model.trainable if model else list(leaves)
    if model:
        norms = model.norm_names(objective.adapts)
        groups = {"norms": norms, "head": [name for name in adaptable if name.rpartition(".")[0] == model.head]}
        groups |= {group: fnmatch.filter(norms, end) for group, end in (("scales", "*.weight"), ("biases", "*.bias"))}

    def matching(word: str) -> list[str]:
        if word in adaptable:
            return [word]
        spellings = {name: (name, *(model.layout.stored_as(name) if model else ())) for name in adaptable}
        return [name for name in adaptable if fnmatch.filter(spellings[name], word)]

    names: list[str] = []
    for word in filter(None, map(str.strip, objective.tensors.split(","))):
        if not (found := groups[word] if word in groups else matching(word)):
            raise _nothing_chosen(word, groups, adaptable)
        names += found
    if not names:
        raise _nothing_chosen(objective.tensors, groups, adaptable)
    if whole := [name for name in names if not jnp.issubdtype(jnp.result_type(leaves[name]), jnp.floating)]:
        raise UserError(f"{listed(whole)} cannot adapt: only floats have gradients. Leave it out in adapts.")
    return list(dict.fromkeys(names))


def _nothing_chosen(word: str, groups: dict[str, list[str]], adaptable: Sequence[str]) -> UserError:
    if word in groups:
        return UserError(f"The method's `adapts` accepts none of the model's {word}. Depths run from 0 to 1.")
    return UserError(
        f"adapts={word} matches no tensor. Use {''.join(f'{group}, ' for group in groups)}or names with * for any "
        f"part: {listed(adaptable)}."
    )
