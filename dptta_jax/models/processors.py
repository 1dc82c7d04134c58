"""Reads `preprocessor_config.json` by the rules of transformers' image processors, which are not timm's."""

import dataclasses
import re
from typing import Any

from dptta_jax.inputs import InputSpec
from dptta_jax.models.layout import PIL_FILTERS, Size, per_channel
from dptta_jax.models.settings import CROP, FLAG, MEAN, NUMBER, SIDE, SIZE, STD, TEXT, Settings, one_of

_COMMON = {"size": 224, "crop_size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "resample": 3,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": 384, "resample": 3},
}
_NUMBER_IS_SHORTEST_EDGE = ("Bit", "CLIP", "ConvNext")
_CONVNEXT_SQUASHES_FROM = 384


@dataclasses.dataclass(frozen=True)
class Processor:
    family: str
    saved: Settings

    @classmethod
    def of(cls, saved: Settings, usual: dict[str, Any]) -> "Processor":
        """One that does not name its class has that of the architecture's `usual` processor."""
        name = saved.get("image_processor_type", TEXT, None) or saved.get("feature_extractor_type", TEXT, None)
        return cls(re.sub(r"(ImageProcessor|FeatureExtractor).*", "", name or usual["image_processor_type"]), saved)

    @property
    def notes(self) -> tuple[str, ...]:
        notes, (height, width) = [], self.output_size
        if self.family not in _DEFAULTS:
            notes.append(
                f"The rules of the model's image processor, {self.family[:40]!r}, are not known: taking ViT's."
            )
        if not self._crops and not (self._resizes and (self._resize()[1] or self.family == "ConvNext")):
            notes.append(
                f"The model's image processor keeps each image's {'shape' if self._resizes else 'size'}, but here "
                f"all are resized and cropped to {height} × {width}. The input, and so the logits, differ from "
                "transformers' for any other. To choose the size, set image_size or input.resize."
            )
        return tuple(notes)

    @property
    def output_size(self) -> Size:
        return self._size("crop_size", False)[0] if self._crops else self._resize()[0]

    def resized(self, size: Size) -> "Processor":
        """For another output, with the same share of the image cropped away."""
        (before, squash), (height, width) = self._resize(), self.output_size
        if self.family != "ConvNext":
            before = int(size[0] / (height / before[0])), int(size[1] / (width / before[1]))
        else:  # it adds its own margin
            before = size
        changes = {"size": {"height": before[0], "width": before[1]} if squash else {"shortest_edge": max(before)}}
        if self._crops or (not squash and size[0] != size[1]):
            changes["crop_size"] = {"height": size[0], "width": size[1]}
        crop = {"do_center_crop": True} if "crop_size" in changes and not self._crops else {}
        return Processor(self.family, Settings(self.saved.values | changes | crop, self.saved.where))

    def inputs(self, channels: int) -> InputSpec:
        settings = self._settings
        before, squash = self._resize()
        if self.family == "ConvNext" and not squash and self._resizes:
            squash = before[0] >= _CONVNEXT_SQUASHES_FROM
            before = before if squash else (int(before[0] / (settings.get("crop_pct", CROP, None) or 0.875)),) * 2
        # Another scale than 1/255 is the same as another mean and std.
        scale = 255 * (settings.get("rescale_factor", NUMBER, 1 / 255) if settings.get("do_rescale", FLAG, True) else 1)
        if not 1e-3 < scale < 1e3:
            settings.refuse("rescale_factor must be near 1/255 or 1")
        scale = 1 if abs(scale - 1) < 1e-6 else scale
        if not settings.get("do_normalize", FLAG, True):
            settings = Settings(settings.values | {"image_mean": 0, "image_std": 1}, settings.where)
        return InputSpec(
            *self.output_size,
            mean=tuple(value / scale for value in per_channel(settings, "image_mean", MEAN, channels)),
            std=tuple(value / scale for value in per_channel(settings, "image_std", STD, channels)),
            interpolation=PIL_FILTERS[settings.get("resample", one_of(range(len(PIL_FILTERS))))],
            squash=squash,
            resize_to=before,
            crop_rounds_down=True,
            crop_only=self._crops and not self._resizes,
        )

    @property
    def _settings(self) -> Settings:
        """transformers writes null for a size or a switch that a processor does not use."""
        unset = [key for key in ("crop_size", "do_center_crop") if self.saved.values.get(key, 0) is None]
        values = {key: value for key, value in self.saved.values.items() if key not in unset}
        return Settings(_COMMON | _DEFAULTS.get(self.family, {}) | values, self.saved.where)

    @property
    def _crops(self) -> bool:
        return self._settings.get("do_center_crop", FLAG, False)

    @property
    def _resizes(self) -> bool:
        return self._settings.get("do_resize", FLAG, True)

    def _resize(self) -> tuple[Size, bool]:
        return self._size("size", self.family in _NUMBER_IS_SHORTEST_EDGE)

    def _size(self, key: str, number_is_shortest_edge: bool) -> tuple[Size, bool]:
        """Height and width, and whether both are fixed, not the shortest edge alone."""
        settings = self._settings
        if not isinstance(settings.values[key], dict):
            is_pair = isinstance(settings.values[key], list)
            return settings.get(key, SIZE)[-2:], is_pair or not number_is_shortest_edge
        sides = settings.section(key)
        given = {name for name, value in sides.values.items() if value is not None}
        if given == {"shortest_edge"}:
            return (sides.get("shortest_edge", SIDE),) * 2, False
        if given != {"height", "width"}:
            settings.refuse(f"{key} must have a height and a width, or a shortest_edge")
        return (sides.get("height", SIDE), sides.get("width", SIDE)), True
