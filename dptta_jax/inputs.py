"""What a model expects of its images: written by `models`, read by `data`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class InputSpec:
    height: int
    width: int
    mean: tuple[float, ...]  # of pixels scaled to [0, 1], for each channel
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    crop_fraction: float = 1.0
    squash: bool = False  # resize both sides, and so lose the aspect ratio

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, len(self.mean)
