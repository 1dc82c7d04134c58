"""A peer on the paper's stack: timm with Opacus."""

import warnings

import peers
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from worker import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, Case, Side, serve


class OpacusPeer:
    def __init__(self, case: Case) -> None:
        self.case, model = case, peers.frozen_model(case).train()  # or its hooks record nothing
        self.adapted = {name: p.requires_grad_() for name, p in peers.adapted_in(model, case.method).items()}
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
        with peers.precision(self.case):
            return self.case.logit_scale * self.model(images).float()

    @torch.no_grad()
    def logits_without_gradient(self, images: torch.Tensor) -> torch.Tensor:
        return self.logits(images)

    def backward(self, images: torch.Tensor) -> int:
        if self.case.method == "sar":  # predicts at θ, then takes its only gradient uphill of it
            self.logits_without_gradient(images)
            before = [p.detach().clone() for p in self.adapted.values()]
            norm = torch.stack([u.norm() for u in self.update.values()]).norm() + 1e-12
            for name, p in self.adapted.items():
                p.data += peers.RHO * self.update[name] / norm
        losses = peers.kept_losses(self.case, images, self.logits(images), self.logits_without_gradient)
        losses.mean().backward()
        if self.case.method == "sar":
            for p, value in zip(self.adapted.values(), before, strict=True):
                p.data.copy_(value)
        return len(losses)

    def step(self, pixels: torch.Tensor) -> int:
        parts, kept = peers.microbatches(self.case, pixels), 0
        for number, part in enumerate(parts, 1):
            kept += self.backward(part)
            if number < len(parts):  # as Opacus's BatchMemoryManager does
                self.optimizer.signal_skip_step()
            self.optimizer.step()
            if number == len(parts):
                self.update = {name: p.grad.clone() for name, p in self.adapted.items()}
            self.optimizer.zero_grad()
        return kept


def prepare(case: Case) -> Side:
    peer = OpacusPeer(case)
    return peers.side_of(case, peer.step, lambda: peer.update)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    serve(prepare)
