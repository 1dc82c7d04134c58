"""What a model expects of its images: written by `models`, read by `data`."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class InputSpec:
    height: int
    width: int
    mean: tuple[float, ...]  # of pixels scaled to [0, 1], for each channel
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    crop_fraction: float = 1.0
    squash: bool = False  # resize both sides, and so lose the aspect ratio
    resize_to: tuple[int, int] | None = None  # height and width, where they are given and not a fraction
    crop_rounds_down: bool = False  # an odd margin is halved as in transformers; timm rounds to even
    crop_only: bool = False  # resize only an image that is too small

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, len(self.mean)

    @property
    def size_before_crop(self) -> tuple[int, int]:
        """The height and width that an image is squashed to, or else just covers."""
        fraction = self.crop_fraction
        return self.resize_to or (math.floor(self.height / fraction), math.floor(self.width / fraction))
