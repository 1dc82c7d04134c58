"""Trains the "own models" of `accuracy.py` in PyTorch, as a team would, and saves them as transformers does.

python benchmarks/accuracy_models.py KIND TRAINING.npz FOLDER
"""

import sys

import numpy as np
import torch
import transformers

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_BATCH = 64


def small_resnet(labels: dict) -> tuple[torch.nn.Module, int, float]:
    """The model, its epochs and its learning rate."""
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128], "depths": [2, 2, 1], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **labels)), 10, 4e-3


def resnet18(labels: dict) -> tuple[torch.nn.Module, int, float]:
    load = transformers.ResNetForImageClassification.from_pretrained
    return load("microsoft/resnet-18", ignore_mismatched_sizes=True, **labels), 8, 5e-4


def dinov2_head(labels: dict) -> tuple[torch.nn.Module, int, float]:
    model = transformers.Dinov2ForImageClassification.from_pretrained("facebook/dinov2-small", **labels)
    model.dinov2.requires_grad_(False)
    return model, 1, 4e-3


def main(kind: str, training: str, folder: str) -> None:
    torch.manual_seed(0)
    data = np.load(training)
    images, targets = torch.tensor(data["images"]).permute(0, 3, 1, 2), torch.tensor(data["labels"])
    names, size = data["names"].tolist(), images.shape[-1]
    model, epochs, rate = KINDS[kind]({"id2label": dict(enumerate(names))})
    model.to(memory_format=torch.channels_last).train()
    optimizer, steps = torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True), len(images) // _BATCH
    plan = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=epochs * steps)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    for _ in range(epochs):
        for chosen in torch.randperm(len(images))[: steps * _BATCH].view(steps, _BATCH):
            batch = ((images[chosen] / 255 - mean) / std).roll((torch.randint(-2, 3, (2,)) * size // 32).tolist(), (2, 3))
            batch = batch.flip(3) if torch.rand(()) < 0.5 else batch
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch.contiguous(memory_format=torch.channels_last), labels=targets[chosen]).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            plan.step()
    model.config.image_size = getattr(model.config, "image_size", size)
    model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": size}, "crop_pct": 1.0}
    transformers.ConvNextImageProcessor(**sizes, image_mean=MEAN, image_std=STD).save_pretrained(folder)


KINDS = {kind.__name__: kind for kind in (small_resnet, resnet18, dinov2_head)}

if __name__ == "__main__":
    main(*sys.argv[1:])
