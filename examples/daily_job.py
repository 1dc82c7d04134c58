"""Adapts to the images in a folder that it has not learnt from before, and exports the model. Run it every day.

python examples/daily_job.py MODEL IMAGES STATE EXPORT
"""

import sys
from pathlib import Path

from PIL import Image

from dptta_jax import Adapter


def daily_job(model: str, images: Path, state: Path, export: Path, epsilon: float = 3) -> Adapter:
    is_first_day = not (state / "adapter.safetensors").exists()
    adapter = Adapter(model, "auto", epsilon=epsilon) if is_first_day else Adapter.restore(state)
    for path in sorted(images.rglob("*.png")):
        with Image.open(path) as image:
            # An id that was learnt from on an earlier day is only answered, so ε holds over all days together.
            adapter([image], ids=[path.relative_to(images)])
    adapter.flush()
    # Save first. If the job dies between the two, no model has been released whose images could be used again.
    adapter.save(state)
    adapter.export(export)
    return adapter


if __name__ == "__main__":
    done = daily_job(sys.argv[1], *map(Path, sys.argv[2:5]))
    print(done.counts, done.health["status"], *done.health["reasons"])
