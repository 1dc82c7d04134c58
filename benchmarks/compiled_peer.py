"""A peer without Opacus, under `torch.compile`. Each image has its own copy of the norms' parameters, so one ordinary
backward pass gives every image's gradient.
"""

import time

import peers
import torch
from worker import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, Case, Side, serve


class NormForEachImage(torch.nn.Module):
    """Its `weight` and `bias` are [images, 1, width], and come with each call."""

    def __init__(self, norm: torch.nn.LayerNorm | torch.nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        self.mean, self.variance = getattr(norm, "running_mean", None), getattr(norm, "running_var", None)
        self.activation = getattr(norm, "act", torch.nn.Identity())  # timm joins it to a BatchNorm

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.mean is None:
            return torch.nn.functional.layer_norm(x, x.shape[-1:], eps=self.eps) * self.weight + self.bias
        x = torch.nn.functional.batch_norm(x, self.mean, self.variance, eps=self.eps)
        return self.activation((x * self.weight.mT[..., None] + self.bias.mT[..., None]).to(x.dtype))


class CompiledPeer:
    def __init__(self, case: Case) -> None:
        self.case, self.model = case, peers.frozen_model(case)
        adapted = peers.adapted_in(self.model, case.method)
        for name in {name.rpartition(".")[0] for name in adapted}:
            self.model.set_submodule(name, NormForEachImage(self.model.get_submodule(name)))
        self.sizes = {name: len(tensor) for name, tensor in adapted.items()}
        self.theta = torch.cat(list(adapted.values()))
        self.theta.grad = torch.zeros_like(self.theta)  # the last Δ
        self.optimizer = torch.optim.SGD([self.theta], LEARNING_RATE, momentum=0.9)
        self.logits, self.clipped_sum = torch.compile(self._logits), torch.compile(_clipped_sum)

    def tensors(self, flat: torch.Tensor) -> peers.Tensors:
        return dict(zip(self.sizes, flat.split(list(self.sizes.values()), -1), strict=True))

    def _logits(self, copies: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        with peers.precision(self.case):
            logits = torch.func.functional_call(self.model, self.tensors(copies[:, None]), images)
        return self.case.logit_scale * logits.float()

    @torch.no_grad()
    def predict(self, images: torch.Tensor) -> torch.Tensor:
        return self.logits(self.theta[None], images)

    def gradients(self, images: torch.Tensor) -> tuple[torch.Tensor, int]:
        """[images, θ], with zeros for an image that is not kept; and the count of those that are."""
        theta = self.theta
        if self.case.method == "sar":  # predicts at θ, then takes its only gradient uphill of it
            self.predict(images)
            theta = theta + peers.RHO * theta.grad / (theta.grad.norm() + 1e-12)
        copies = theta.repeat(len(images), 1).requires_grad_()
        losses = peers.kept_losses(self.case, images, self.logits(copies, images), self.predict)
        return torch.autograd.grad(losses.sum(), copies)[0], len(losses)

    def update(self, pixels: torch.Tensor) -> tuple[torch.Tensor, int]:
        mode, total, kept = self.case.mode, torch.zeros_like(self.theta), 0
        for images in peers.microbatches(self.case, pixels):
            gradients, count = self.gradients(images)
            total += gradients.sum(0) if mode == "plain" else self.clipped_sum(gradients)
            kept += count
        if mode == "dp":
            total += NOISE_MULTIPLIER * CLIP_NORM * torch.randn_like(total)
        return total / (max(kept, 1) if mode == "plain" else len(pixels)), kept

    def step(self, pixels: torch.Tensor) -> int:
        self.theta.grad, kept = self.update(pixels)
        self.optimizer.step()
        return kept


def _clipped_sum(gradients: torch.Tensor) -> torch.Tensor:
    return (gradients * CLIP_NORM / gradients.norm(dim=1, keepdim=True).clamp(min=CLIP_NORM)).sum(0)


def prepare(case: Case) -> Side:
    peer, start = CompiledPeer(case), time.perf_counter()
    peer.update(peers.pixels_of(case))[0].cpu()  # compiles every shape that a step has, and leaves θ as it is
    side = peers.side_of(case, peer.step, lambda: peer.tensors(peer.theta.grad))
    return side._replace(compile_seconds=time.perf_counter() - start)


if __name__ == "__main__":
    serve(prepare)
