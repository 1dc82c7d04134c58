"""The peer: the same methods on the paper's stack, timm with Opacus. It needs the `peer` extra, and not JAX."""

import functools
import json
import math
import re
import warnings
from pathlib import Path

import timm
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from safetensors.torch import load_file
from worker import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, Case, Side, serve

LOG_K, RHO = math.log(1000), 0.05
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def entropy(logits: torch.Tensor) -> torch.Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def opinion_entropy(logits: torch.Tensor) -> torch.Tensor:
    norm = logits.norm(dim=-1, keepdim=True)
    masses = torch.cat([logits / norm * norm.detach(), torch.full_like(norm, LOG_K)], -1).softmax(-1) + 1e-7
    return -(masses * masses.log()).sum(-1)


class Peer:
    def __init__(self, case: Case) -> None:
        self.case = case
        architecture = json.loads(Path(case.folder, "config.json").read_text())["architecture"]
        # Opacus has its fast per-sample rule for PyTorch's own LayerNorm, and not for timm's subclass.
        model = timm.create_model(architecture, norm_layer=functools.partial(torch.nn.LayerNorm, eps=1e-6))
        model.load_state_dict(load_file(f"{case.folder}/model.safetensors"))
        model.to(DEVICE).requires_grad_(False)
        norms = r".*norm\d?\..*" if case.method in ("tent", "eata") else r"blocks\.[0-8]\.norm\d\..*"
        self.adapted = {name: p.requires_grad_() for name, p in model.named_parameters() if re.fullmatch(norms, name)}
        self.model, self.optimizer = model, torch.optim.SGD(self.adapted.values(), LEARNING_RATE, momentum=0.9)
        if case.mode != "plain":
            self.model = GradSampleModule(model)
            self.optimizer = DPOptimizer(
                self.optimizer,
                noise_multiplier=NOISE_MULTIPLIER if case.mode == "dp" else 0.0,
                max_grad_norm=CLIP_NORM,
                expected_batch_size=case.batch_size,
            )
        self.update = {name: torch.zeros_like(p) for name, p in self.adapted.items()}

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.case.dtype == "bfloat16"):
            return self.case.logit_scale * self.model(images).float()

    @torch.no_grad()
    def logits_without_gradient(self, images: torch.Tensor) -> torch.Tensor:
        return self.logits(images)

    def losses(self, images: torch.Tensor) -> torch.Tensor:
        """The loss of each kept image."""
        method, logits = self.case.method, self.logits(images)
        uncertainty = opinion_entropy(logits) if method == "deyo_come" else entropy(logits)
        if method in ("tent", "sar"):
            return uncertainty
        if self.case.mode != "dp":
            kept = uncertainty < (0.4 if method == "eata" else 0.5) * LOG_K
            images, logits, uncertainty = images[kept], logits[kept], uncertainty[kept]
        weight = torch.exp(0.4 * LOG_K - uncertainty.detach())
        if method != "eata":
            occluded = images.clone()
            occluded[..., 56:168, 56:168] = images.mean((2, 3), keepdim=True)
            drop = logits.detach().softmax(-1) - self.logits_without_gradient(occluded).softmax(-1)
            weight = weight + drop.gather(1, logits.argmax(1, keepdim=True))[:, 0].exp()
        return uncertainty * weight

    def backward(self, images: torch.Tensor) -> int:
        if self.case.method == "sar":  # predicts at θ, then takes its only gradient uphill of it
            self.logits_without_gradient(images)
            before = [p.detach().clone() for p in self.adapted.values()]
            norm = torch.stack([u.norm() for u in self.update.values()]).norm() + 1e-12
            for name, p in self.adapted.items():
                p.data += RHO * self.update[name] / norm
        losses = self.losses(images)
        losses.mean().backward()
        if self.case.method == "sar":
            for p, value in zip(self.adapted.values(), before, strict=True):
                p.data.copy_(value)
        return len(losses)

    def step(self, pixels: torch.Tensor) -> int:
        batch = pixels.to(DEVICE, non_blocking=True).permute(0, 3, 1, 2)
        parts, kept = batch.split(self.case.microbatch or len(batch)), 0
        for number, part in enumerate(parts, 1):
            kept += self.backward(part / 127.5 - 1)
            if number < len(parts):  # as Opacus's BatchMemoryManager does
                self.optimizer.signal_skip_step()
            self.optimizer.step()
            if number == len(parts):
                self.update = {name: p.grad.clone() for name, p in self.adapted.items()}
            self.optimizer.zero_grad()
        return kept


def prepare(case: Case) -> Side:
    peer, images = Peer(case), torch.from_numpy(case.images())
    images = images.pin_memory() if DEVICE == "cuda" else images

    def turn() -> int:
        kept = [peer.step(images) for _ in range(case.steps_a_turn)]
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return kept[-1]

    return Side(
        turn,
        lambda: {name: value.cpu().numpy() for name, value in peer.update.items()},
        lambda: torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else None,
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    serve(prepare)
