"""training.py's peer: the example's model and training in Opacus. It needs the `peer` extra, and not JAX."""

import json
import sys
import time
import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def model_from(given: dict[str, torch.Tensor]) -> nn.Module:
    first, second, hidden, head = (
        nn.Conv2d(1, 16, 8, 2, 3),
        nn.Conv2d(16, 32, 4, 2),
        nn.Linear(512, 32),
        nn.Linear(32, 10),
    )
    shapes = {"first.linear": (8, 8, 1), "second.linear": (4, 4, 16), "hidden": (4, 4, 32), "head": (1, 1, 32)}
    for layer, (name, shape) in zip((first, second, hidden, head), shapes.items(), strict=True):
        weight = given[f"{name}.kernel"].reshape(*shape, -1).permute(3, 2, 0, 1)  # from channels last
        layer.load_state_dict({"weight": weight.reshape(layer.weight.shape), "bias": given[f"{name}.bias"]})
    convs = (first, nn.Tanh(), nn.MaxPool2d(2, 1), second, nn.Tanh(), nn.MaxPool2d(2, 1))
    return nn.Sequential(*convs, nn.Flatten(), hidden, nn.Tanh(), head).to(DEVICE)


def main(path: str, settings: str) -> None:
    epochs, epsilon, delta, batch_size, clip_norm, learning_rate, momentum = json.loads(settings)
    given = {name: torch.from_numpy(array).to(DEVICE) for name, array in np.load(path).items()}
    images, test_images = (given[name].reshape(-1, 1, 28, 28) / 127.5 - 1 for name in ("images", "test_images"))
    labels, model = given["labels"].long(), GradSampleModule(model_from(given))
    with torch.no_grad():
        torch.testing.assert_close(model(test_images[:8]), given["logits"], atol=1e-2, rtol=0)

    marks = [(time.perf_counter(), time.process_time())]
    rate, steps_an_epoch = batch_size / len(images), round(len(images) / batch_size)
    sigma = get_noise_multiplier(
        target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=epochs * steps_an_epoch, accountant="prv"
    )
    sgd = torch.optim.SGD(model.parameters(), learning_rate, momentum)
    optimizer = DPOptimizer(sgd, noise_multiplier=sigma, max_grad_norm=clip_norm, expected_batch_size=batch_size)
    # Its own sampler, on tensors in memory: a DataLoader would only slow it.
    sampler = UniformWithReplacementSampler(num_samples=len(images), sample_rate=rate, steps=steps_an_epoch)
    for _ in range(epochs):
        for indices in sampler:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[indices]), labels[indices])
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        marks.append((time.perf_counter(), time.process_time()))
    with torch.no_grad():
        top1 = 100 * (model(test_images).argmax(-1) == given["test_labels"]).float().mean().item()
    print(json.dumps({"top1": top1, "marks": marks}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
