"""Trains the own models of `accuracy.py` in PyTorch, as a team would, and saves them as transformers does.

python -P benchmarks/accuracy_models.py KIND EPOCHS TRAINING.npz FOLDER
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def small_resnet(images: torch.Tensor, targets: torch.Tensor, epochs: int, **labels: Any) -> Any:
    """From random weights."""
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128], "depths": [2, 2, 1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **labels))
    return _fitted(model, lambda chosen: model(_augmented(images[chosen])).logits, targets, epochs, 128, 5e-3)


def resnet18(images: torch.Tensor, targets: torch.Tensor, epochs: int, **labels: Any) -> Any:
    load = transformers.ResNetForImageClassification.from_pretrained
    model = load("microsoft/resnet-18", ignore_mismatched_sizes=True, num_labels=len(labels["id2label"]), **labels)
    return _fitted(model, lambda chosen: model(_augmented(images[chosen])).logits, targets, epochs, 32, 4e-4)


def dinov2(images: torch.Tensor, targets: torch.Tensor, epochs: int, **labels: Any) -> Any:
    """A linear head on the frozen backbone."""
    model = transformers.Dinov2ForImageClassification.from_pretrained("facebook/dinov2-small", **labels)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        tokens = torch.cat([model.dinov2(_normalised(some)).last_hidden_state for some in images.split(32)])
    features = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).float()
    _fitted(model.classifier, lambda chosen: model.classifier(features[chosen]), targets, epochs, 32, 2e-3)
    return model


def _fitted(model: Any, logits: Callable[..., Any], targets: torch.Tensor, epochs: int, batch: int, rate: float) -> Any:
    model.to(memory_format=torch.channels_last).train()
    optimizer, steps = torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True), len(targets) // batch
    plan = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=epochs * steps)
    for _ in range(epochs):
        for chosen in torch.randperm(len(targets))[: steps * batch].view(steps, batch):
            with torch.autocast("cpu", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(logits(chosen), targets[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            plan.step()
    return model.to(memory_format=torch.contiguous_format)


def _normalised(images: torch.Tensor) -> torch.Tensor:
    return ((images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def _augmented(images: torch.Tensor) -> torch.Tensor:
    moved = images.roll((torch.randint(-2, 3, (2,)) * images.shape[1] // 32).tolist(), (1, 2))
    return _normalised(moved.flip(2) if torch.rand(()) < 0.5 else moved)


def main(kind: str, epochs: str, training: str, folder: str) -> None:
    torch.manual_seed(0)
    data, train = np.load(training), {one.__name__: one for one in (small_resnet, resnet18, dinov2)}[kind]
    images, targets, names = torch.tensor(data["images"]), torch.tensor(data["labels"]), data["names"].tolist()
    train(images, targets, int(epochs), id2label=dict(enumerate(names))).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": images.shape[1]}, "crop_pct": 1.0}
    transformers.ConvNextImageProcessor(**sizes, image_mean=MEAN, image_std=STD).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
