"""What Tent's batch statistics, which are not private, gain on a timm ResNet in PyTorch, on a run's own images.

pip install '.[corruptions,peer]'
python -m tools.check_batch_statistics timm/resnet18.a1_in1k PHOTOS
"""

import argparse

import numpy as np
import timm
import torch

from dptta_jax.config.schema import Config
from dptta_jax.data.loader import load_batches
from dptta_jax.running.plan import plan_trials

BATCH_SIZE, LEARNING_RATE = 64, 2.5e-4  # Tent's published setting for ImageNet-C


def top1(folder: str, batches: list[torch.Tensor], labels: np.ndarray, batch_statistics: bool, tent: bool) -> float:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)
    norms = torch.nn.ModuleList(layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    norms.train(batch_statistics).requires_grad_(tent)
    optimizer, predicted = torch.optim.SGD(norms.parameters(), LEARNING_RATE, momentum=0.9), []
    for images in batches:
        logits = model(images)
        predicted += logits.argmax(1).tolist()
        if tent:
            optimizer.zero_grad()
            torch.distributions.Categorical(logits=logits).entropy().mean().backward()
            optimizer.step()
    return 100 * float(np.mean(predicted == labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos")
    options = parser.parse_args()
    data = {"source": options.photos, "generate": True, "corruptions": "gaussian_noise", "severity": 4, "limit": 512}
    fields = {"model": options.model, "image_size": 128, "mode": "source", "batch_size": BATCH_SIZE}
    [trial] = plan_trials([Config().updated(fields | {f"data.{key}": value for key, value in data.items()})], False)
    inputs, batches, labels = trial.model.layout.inputs, [], []
    for (images, real), known in zip(load_batches(trial.stream, inputs), trial.stream.labels, strict=True):
        batches.append(torch.from_numpy((images[real] / 255 - inputs.mean) / inputs.std).float().permute(0, 3, 1, 2))
        labels += known[real].tolist()
    arms = {"frozen statistics": (False, False), "batch statistics": (True, False), "and Tent's steps": (True, True)}
    for name, arm in arms.items():
        print(f"{name}: {top1(str(trial.model.folder), batches, np.array(labels), *arm):.1f}", flush=True)
