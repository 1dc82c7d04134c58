"""Checks that timm and transformers load our exports and give our logits, and that we preprocess as timm does.

    pip install '.[dev,peer]'
    python -m tools.check_against_pytorch [--record]

--record rewrites the logits that tests/models expects.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

from dptta_jax import Adapter
from dptta_jax.data.preprocess import preprocess
from dptta_jax.inputs import InputSpec
from tests.helpers import REFERENCE, random_images
from tests.models.variants import EXPECTED, VARIANTS


@torch.no_grad()
def pytorch_logits(folder: Path, images: np.ndarray, **options: int) -> np.ndarray:
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
    if (folder / "preprocessor_config.json").exists():
        return transformers.AutoModelForImageClassification.from_pretrained(folder)(pixels).logits.numpy()
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()(pixels).numpy()


def check_models(scratch: Path) -> dict[str, np.ndarray]:
    """Returns PyTorch's logits for each variant before it is adapted."""
    recorded = {}
    for name, (write, size) in (VARIANTS | {"convnext": (lambda _: REFERENCE / "convnext", 32)}).items():
        source, images = write(scratch / name), random_images(2, size=size or 16)
        adapter = Adapter(source, image_size=size, batch_size=2, learning_rate=0.1, clip_norm=1.0)
        adapter.export(scratch / "before")
        # timm interpolates the position embedding by itself, which checks ours.
        timm_resizes = size and "transformers" not in name and name != "convnext"
        unadapted = pytorch_logits(source, images, img_size=size) if timm_resizes else None
        recorded[name] = pytorch_logits(scratch / "before", images) if unadapted is None else unadapted
        before = np.abs(adapter(images) - recorded[name]).max()
        adapter.export(scratch / f"{name} adapted")
        after = np.abs(adapter.predict(images) - pytorch_logits(scratch / f"{name} adapted", images)).max()
        print(f"{name}: logits differ by {before:.0e} before adapting, and by {after:.0e} for the export")
        assert max(before, after) < 1e-4
        for file in (scratch / "before").iterdir():
            file.unlink()
    return {name: recorded[name] for name in VARIANTS}


def check_preprocessing() -> None:
    rng = np.random.default_rng(0)
    for crop, squash, interpolation in ((0.9, False, "bicubic"), (0.95, False, "bicubic"), (1.0, True, "bilinear")):
        mode = "squash" if squash else "center"
        theirs = timm.data.create_transform(
            224, crop_pct=crop, crop_mode=mode, interpolation=interpolation, normalize=False
        )
        for height, width in [(224, 224), *rng.integers(30, 700, (40, 2))]:
            image = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
            ours = preprocess(image, InputSpec(224, 224, (0, 0, 0), (1, 1, 1), interpolation, crop, squash))
            assert np.array_equal(ours, theirs(image).permute(1, 2, 0).numpy())
    print("preprocessing: the same pixels as timm's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        logits = check_models(Path(folder))
    check_preprocessing()
    if "--record" in sys.argv:
        np.savez(EXPECTED, **logits)
