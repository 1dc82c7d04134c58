"""`check_data`: labelled images that are never adapted on, and on which the two models are compared."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dptta_jax.classifier import Classifier
from dptta_jax.config.schema import Config
from dptta_jax.data import identity
from dptta_jax.data.catalog import CLEAN
from dptta_jax.data.copies import distinct_files, first_copies, possible_copies
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.data.loader import load_batches, read_image
from dptta_jax.data.order import PADDING, Stream, arrange
from dptta_jax.data.visits import Visit, choose_visits, open_catalog
from dptta_jax.errors import UserError, listed
from dptta_jax.inputs import InputSpec
from dptta_jax.verdict.answers import Answers
from dptta_jax.verdict.comparison import compare

Predict = Callable[[np.ndarray], np.ndarray]  # from a batch of the model's inputs to logits


@dataclasses.dataclass(frozen=True, eq=False)
class CheckData:
    stream: Stream
    classes: tuple[int, ...]  # in play
    inputs: InputSpec
    preprocess: str
    notes: tuple[str, ...] = ()
    _of_source: list[Answers] = dataclasses.field(default_factory=list, init=False)  # for all of a sweep's trials

    @functools.cached_property
    def sha256(self) -> str:
        return identity.fingerprint(self.stream)

    def without(self, slots: np.ndarray, why: str) -> "CheckData":
        """`why` ends the sentence "They ...", and `slots` has a flag for each of the stream's."""
        stream, slots = self.stream, slots & (self.stream.visit != PADDING)
        if not slots.any():
            return self
        files = listed((visit.domain.files[item] for visit, item in stream.items_at(slots)), 2)
        if slots.sum() == stream.images:
            raise UserError(f"check_data has nothing to check on: all its labelled images {why} ({files}).")
        note = f"check_data: left out {slots.sum():,} of its images, which {why} ({files})."
        return dataclasses.replace(self, stream=_without(stream, slots), notes=(*self.notes, note))

    def compare(self, source: Predict, adapted: Predict) -> dict[str, Any]:
        """The `comparison` record."""
        if not self._of_source:
            self._of_source.append(self._answers(source))
        labels, before, after = labels_in_play(self.stream, self.classes), self._of_source[0], self._answers(adapted)
        names = [self.stream.labelling.classes.names[number] for number in self.classes]
        found = compare(labels, before, after, names, groups_of(self.stream))
        return found | {"scored_on": "check_data", "predictions": "final", "data_sha256": self.sha256}

    def _answers(self, predict: Predict) -> Answers:
        with contextlib.closing(load_batches(self.stream, self.inputs, self.preprocess)) as batches:
            parts = [Answers.of(predict(images)) for images, _ in batches]
        return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def open_check_data(config: Config, classifier: Classifier, index: ClassIndex, adapted_on: Stream | None) -> CheckData:
    """Finds every mistake in it now. `index` has the classes' names as the adapted images' source gives them."""
    assert classifier.model is not None
    visits, notes = _visits(config, index)
    stream, classes = arrange(visits, config.batch_size, shuffle=False), classifier.classes or range(index.num_classes)
    if (stream.labels == NO_LABEL).all():
        raise UserError(
            f"check_data={config.check_data} has no labels. Put its images in folders named after the classes "
            f"({listed(index.names, 3)}), or name a table of labels in check_labels. If the classes have other names, "
            "list them in the model's order in data.class_names."
        )
    inputs, preprocess = classifier.model.layout.inputs, config.data.preprocess
    stream = _without(stream, stream.labels == NO_LABEL)
    check = CheckData(stream, tuple(classes), inputs, preprocess, tuple(f"check_data: {note}" for note in notes))
    check = check.without(~np.isin(stream.labels, classes), "are of classes that are not in play")
    if adapted_on:
        try:
            check = check.without(_also_in(check.stream, adapted_on), "are also adapted on")
        except UserError as error:
            raise UserError(f"{error} Move them out of data.source, or give their labels in data.labels.") from None
    unreadable, real = np.zeros(check.stream.visit.shape, bool), check.stream.visit != PADDING
    items = check.stream.items_at(real)
    unreadable[real] = [isinstance(read_image(visit.domain, item, inputs, preprocess), str) for visit, item in items]
    return check.without(unreadable, "cannot be read")


def labels_in_play(stream: Stream, classes: tuple[int, ...] | None) -> np.ndarray:
    """For each slot in turn, numbered among `classes`, which must hold them all."""
    labels = stream.labels.ravel()
    return labels if classes is None else np.where(labels == NO_LABEL, NO_LABEL, np.searchsorted(classes, labels))


@functools.lru_cache(maxsize=4)
def groups_of(stream: Stream) -> np.ndarray:
    """For each slot in turn, a number that is equal for the images of one id, or else the versions of one photo."""
    numbers, ids = dict[str, int](), [visit.domain.ids or () for visit in stream.visits]
    if not all(ids):
        return identity.photo_numbers(stream).ravel()
    return stream.per_slot([np.array([numbers.setdefault(one, len(numbers)) for one in some]) for some in ids]).ravel()


def _visits(config: Config, index: ClassIndex) -> tuple[list[Visit], list[str]]:
    """Where it has corruptions, they are the run's."""
    data, table = config.data, ("file_column", "label_column", "allow_absent") if config.check_labels else ()
    options = data.model_dump(include={"tfds_dir", "white_level", "generate", *table})
    try:
        catalog = open_catalog(config.check_data or "", index, labels=config.check_labels or "auto", **options)
        is_clean = not catalog.has_severities or catalog.default == (CLEAN,)
        visits = choose_visits(catalog, "all" if is_clean else data.corruptions, data.severity)
    except UserError as error:
        raise UserError(f"In check_data: {error}".replace("data.labels", "check_labels")) from None
    notes = dict.fromkeys([*catalog.notes, *(note for visit in visits for note in visit.domain.notes)])
    return visits, [note.replace("data.labels", "check_labels") for note in notes]


def _also_in(stream: Stream, other: Stream) -> np.ndarray:
    """Which slots show a stored image that `other` shows too, by a link or as a copy."""
    own, file_of = distinct_files(stream)
    theirs = possible_copies(distinct_files(other)[0], own)
    found = np.zeros(stream.visit.shape, bool)
    found[stream.visit != PADDING] = (first_copies(theirs + own)[len(theirs) :] < len(theirs))[file_of]
    return found


def _without(stream: Stream, slots: np.ndarray) -> Stream:
    """The others close up, so that a few labels in a large folder take few batches."""
    kept, size = ~slots & (stream.visit != PADDING), stream.visit.shape[1]
    visit, item = (np.append(one[kept], [PADDING] * (-kept.sum() % size)) for one in (stream.visit, stream.item))
    rows = np.stack([visit, item.clip(0)]).astype(np.int32).reshape(2, -1, size)
    return Stream(stream.visits, rows[0], rows[1], (0,))
