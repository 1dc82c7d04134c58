"""Which saves an `Adapter` descends from. It may replace those, and no other: any other knows ids that it does not."""

import uuid
from collections.abc import Mapping


class Lineage:
    """For each `Adapter` in a line of restores, the number of its last save in that line. Not thread-safe."""

    def __init__(self, restored_from: Mapping[str, int] | None = None) -> None:
        self._saves, self._own = dict(restored_from or {}), uuid.uuid4().hex[:16]

    def next_save(self) -> dict[str, int]:
        self._saves[self._own] = self._saves.get(self._own, 0) + 1
        return dict(self._saves)


def objection(new: Mapping[str, int], stored: Mapping[str, int]) -> str | None:
    """Why the save with the lineage `new` may not replace the one with `stored`."""
    if all(new.get(adapter, 0) >= number for adapter, number in stored.items()):
        return None
    if new.keys() & stored.keys():
        return (
            "has a newer save than this Adapter was restored from, so nothing was saved. Both may have learnt from the "
            "same records: release nothing of this Adapter, and restore that save."
        )
    return "holds the save of another Adapter, so nothing was saved. Restore that one, or save to another folder."
