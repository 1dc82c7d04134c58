"""Eager PyTorch's plain gradient of the same norms, and its forward pass. It does no work for each image, so it is not
private: it shows what the machine can do.
"""

import itertools
import time
from collections.abc import Callable

import peers
import torch
from worker import Case, Side, serve

_LAYOUTS = (torch.channels_last, torch.contiguous_format)


def at_its_fastest(
    case: Case, work: Callable[[torch.nn.Module, torch.Tensor], object]
) -> Callable[[torch.Tensor], int]:
    """`work` over a batch, in the best of a few microbatches and memory layouts."""
    models = {layout: peers.frozen_model(case).to(memory_format=layout) for layout in _LAYOUTS[case.is_vit :]}

    def run(layout: torch.memory_format, size: int, pixels: torch.Tensor) -> int:
        for images in peers.microbatches(case._replace(microbatch=size), pixels):
            work(models[layout], images.contiguous(memory_format=layout))
        return len(pixels)

    def seconds_an_image(choice: tuple[torch.memory_format, int]) -> float:
        times = []
        for _ in range(2):  # the first sets its kernels up
            start = time.perf_counter()
            run(*choice, peers.pixels_of(case)[: choice[1]])
            peers.wait()
            times.append((time.perf_counter() - start) / choice[1])
        return min(times)

    sizes = {min(size, case.batch_size) for size in ((2, 8) if peers.DEVICE == "cpu" and not case.is_vit else (64,))}
    choices = list(itertools.product(models, sizes))
    best = min(choices, key=seconds_an_image) if len(choices) > 1 else choices[0]
    return lambda pixels: run(*best, pixels)


def prepare(case: Case) -> Side:
    def logits(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
        with peers.precision(case):
            return model(images).float()

    def gradient(model: torch.nn.Module, images: torch.Tensor) -> object:
        norms = [tensor.requires_grad_() for tensor in peers.adapted_in(model, "tent").values()]
        return torch.autograd.grad(peers.entropy(logits(model, images)).sum(), norms)

    step, forward = (
        peers.side_of(case, at_its_fastest(case, work), dict) for work in (gradient, torch.no_grad()(logits))
    )
    return step._replace(forward=forward.turn)


if __name__ == "__main__":
    serve(prepare)
