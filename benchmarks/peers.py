"""What the two PyTorch peers share: timm's model, and the methods' losses. They need the `peer` extra, and not JAX."""

import functools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file
from worker import Case, Side

LOG_K, RHO = math.log(1000), 0.05
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = dict[str, torch.Tensor]


def frozen_model(case: Case) -> torch.nn.Module:
    config = json.loads(Path(case.folder, "config.json").read_text())
    # Opacus has its fast per-sample rule for PyTorch's own LayerNorm, and not for timm's subclass.
    norm = functools.partial(torch.nn.LayerNorm, eps=1e-6)
    model = timm.create_model(
        config["architecture"], **config["model_args"], **({"norm_layer": norm} if case.is_vit else {})
    )
    model.load_state_dict(load_file(f"{case.folder}/model.safetensors"))
    return model.to(DEVICE).eval().requires_grad_(False)


def adapted_in(model: torch.nn.Module, method: str) -> Tensors:
    """All norms, or those of the first three quarters of a ViT's blocks."""
    norms = [
        name for name, layer in model.named_modules() if isinstance(layer, torch.nn.LayerNorm | torch.nn.BatchNorm2d)
    ]
    if method not in ("tent", "eata"):
        early = "|".join(map(str, range(math.ceil(0.75 * len(model.blocks)))))
        norms = [name for name in norms if re.match(rf"blocks\.({early})\.", name)]
    return {f"{name}.{part}": getattr(model.get_submodule(name), part) for name in norms for part in ("weight", "bias")}


def precision(case: Case) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=case.dtype == "bfloat16")


def microbatches(case: Case, pixels: torch.Tensor) -> list[torch.Tensor]:
    batch = pixels.to(DEVICE, non_blocking=True).permute(0, 3, 1, 2)
    return [part / 127.5 - 1 for part in batch.split(case.microbatch or len(batch))]


def entropy(logits: torch.Tensor) -> torch.Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def opinion_entropy(logits: torch.Tensor) -> torch.Tensor:
    norm = logits.norm(dim=-1, keepdim=True)
    masses = torch.cat([logits / norm * norm.detach(), torch.full_like(norm, LOG_K)], -1).softmax(-1) + 1e-7
    return -(masses * masses.log()).sum(-1)


def kept_losses(
    case: Case, images: torch.Tensor, logits: torch.Tensor, predict: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The loss of each image that the method keeps. `predict` takes no gradient."""
    uncertainty = opinion_entropy(logits) if case.method == "deyo_come" else entropy(logits)
    if case.method in ("tent", "sar"):
        return uncertainty
    if case.mode != "dp":
        kept = uncertainty < (0.4 if case.method == "eata" else 0.5) * LOG_K
        images, logits, uncertainty = images[kept], logits[kept], uncertainty[kept]
    weight = torch.exp(0.4 * LOG_K - uncertainty.detach())
    if case.method != "eata" and len(images):
        occluded, middle = images.clone(), slice(images.shape[-1] // 4, 3 * images.shape[-1] // 4)
        occluded[..., middle, middle] = images.mean((2, 3), keepdim=True)
        drop = logits.detach().softmax(-1) - predict(occluded).softmax(-1)
        weight = weight + drop.gather(1, logits.argmax(1, keepdim=True))[:, 0].exp()
    return uncertainty * weight


def pixels_of(case: Case) -> torch.Tensor:
    images = torch.from_numpy(case.images())
    return images.pin_memory() if DEVICE == "cuda" else images


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def side_of(case: Case, step: Callable[[torch.Tensor], int], update: Callable[[], Tensors]) -> Side:
    pixels = pixels_of(case)

    def turn() -> int:
        kept = [step(pixels) for _ in range(case.steps_a_turn)]
        wait()
        return kept[-1]

    return Side(
        turn,
        lambda: {name: value.cpu().numpy() for name, value in update().items()},
        lambda: torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else None,
    )
