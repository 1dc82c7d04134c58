"""The order in which images arrive. It depends on names, labels and the seed, and never on pixels."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from dptta_jax.data.catalog import Labelling
from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.data.visits import Visit
from dptta_jax.errors import UserError

ORDERS = ("sequential", "mixed", "gradual", "class_sorted", "imbalanced")
PADDING = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Every slot of every batch, as arrays [steps, batch].

    Attributes:
        visit: which of `visits` the slot's image belongs to, or `PADDING`.
        item: its index in that visit's domain.
        starts: the steps at which an episode starts. No batch spans two.
    """

    visits: Sequence[Visit]
    visit: np.ndarray
    item: np.ndarray
    starts: tuple[int, ...]

    @property
    def steps(self) -> int:
        return len(self.visit)

    @property
    def images(self) -> int:
        return int((self.visit != PADDING).sum())

    @property
    def labelling(self) -> Labelling:
        return self.visits[0].domain.labelling

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for visit in self.visits for note in visit.domain.notes))

    def items_at(self, slots: np.ndarray) -> list[tuple[Visit, int]]:
        """The visit, and the place in its domain, of each flagged slot in turn."""
        pairs = zip(self.visit[slots].tolist(), self.item[slots].tolist(), strict=True)
        return [(self.visits[visit], item) for visit, item in pairs]

    def per_slot(self, per_visit: Sequence[np.ndarray]) -> np.ndarray:
        """Looks each slot's image up in an array for its domain. Padding gets -1."""
        offsets = np.cumsum([0, *map(len, per_visit)])
        return np.where(self.visit == PADDING, -1, np.concatenate(per_visit)[offsets[self.visit.clip(0)] + self.item])

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self.per_slot([visit.domain.labels for visit in self.visits]).astype(np.int32)


def arrange(
    visits: Sequence[Visit],
    batch_size: int,
    *,
    seed: int = 0,
    shuffle: bool = True,
    limit: int | None = None,
    order: str = "sequential",
    concentration: float = 0.1,
) -> Stream:
    episodes = []
    for number, (name, domain) in enumerate(visits):
        # Every domain has the same shuffle: a limit then takes the same photos, and their repeats are far apart.
        rng = np.random.default_rng(seed)
        items = (rng.permutation(len(domain.files)) if shuffle else np.arange(len(domain.files)))[:limit]
        if order in ("class_sorted", "imbalanced"):
            labels = domain.labels[items]
            if (labels == NO_LABEL).any():
                raise UserError(
                    f"data.order={order} needs a label for every image, which {name} lacks. Set data.labels."
                )
            items = items[np.argsort(_time_slots(labels, order, shuffle, concentration, rng), kind="stable")]
        episodes.append(np.stack([np.full(len(items), number), items], axis=1))
    if order == "mixed":
        everything = np.concatenate(episodes)
        in_turn = np.argsort(np.concatenate([np.arange(len(episode)) for episode in episodes]), kind="stable")
        episodes = [everything[np.random.default_rng(seed).permutation(len(everything)) if shuffle else in_turn]]
    padded = [np.concatenate([e, np.tile([PADDING, 0], (-len(e) % batch_size, 1))]) for e in episodes]
    slots = np.concatenate(padded).astype(np.int32).reshape(-1, batch_size, 2)
    starts = np.cumsum([0, *(len(episode) // batch_size for episode in padded[:-1])])
    return Stream(visits, slots[..., 0], slots[..., 1], tuple(starts.tolist()))


def _time_slots(
    labels: np.ndarray, order: str, shuffle: bool, concentration: float, rng: np.random.Generator
) -> np.ndarray:
    """When each image comes. `imbalanced` spreads each class over as many periods as classes, by a Dirichlet draw."""
    classes, class_of = np.unique(labels, return_inverse=True)
    if order == "class_sorted":
        return rng.permutation(len(classes))[class_of] if shuffle else class_of
    periods = np.empty(len(labels), int)
    for number in range(len(classes)):
        members = class_of == number
        shares = rng.dirichlet(np.full(len(classes), concentration))
        periods[members] = rng.choice(len(classes), members.sum(), p=shares)
    return periods
