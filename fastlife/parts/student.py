"""The student: one small VAE for all domains, with an expert head and, given labels, a classifier."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife import ops
from fastlife.config import Config
from fastlife.nn import classifier_for, family, grow
from fastlife.parts.classifying import one_hot
from fastlife.parts.experts import CODE, code
from fastlife.parts.prior import Prior
from fastlife.parts.vae import Posterior, gumbel, reconstruction_error, vae_loss
from fastlife.training import draws


class Fit(NamedTuple):
    loss: Tensor  # [n]
    error: Tensor  # [n]
    output: Tensor


class Student(nn.Module):
    """Its latent is all that the decoder reads: z, then the expert's code and the label if the decoder sees them."""

    centres: Tensor  # [experts, latent] the means of the conditional prior
    codes: Tensor  # [experts, CODE]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, c = config, config
        reader, writer, _ = family(c.network)
        self.encoder = reader(c.size, c.channels, c.student_width, 2 * c.latent)
        self.decoder = writer(c.size, c.channels, c.student_width, c.latent + CODE * c.decoder_sees_expert)
        self.expert_head = nn.Linear(c.latent, 1)  # q(e | z)
        self.classifier: nn.Sequential | None = None
        self.prior = Prior()
        self.register_buffer("centres", torch.empty(0, c.latent))
        self.register_buffer("codes", torch.empty(0, CODE))

    def grow(self, experts: int, labels: int) -> None:
        c, device = self.config, self.centres.device
        for expert in range(len(self.centres), experts):
            centre = {
                "bounded": 4 * F.normalize(torch.randn(c.latent), dim=0),
                "index": torch.full((c.latent,), float(expert)),  # eq. 5.12
                "zero": torch.zeros(c.latent),
            }[c.prior]
            self.centres = torch.cat([self.centres, centre[None].to(device)])
            self.codes = torch.cat([self.codes, code(expert)[None].to(device)])
        grow(self.expert_head, outputs=experts)
        if labels:
            if self.classifier is None:
                self.classifier = classifier_for(c, labels).to(device)
            grow(self.classifier[-1], outputs=labels)
            grow(self.decoder[0], inputs=c.latent + CODE * c.decoder_sees_expert + labels * c.decoder_sees_label)
        self.prior.widen(self.latent_width)

    @torch.no_grad()
    def retire(self, expert: int) -> None:
        """The head never names this expert again."""
        self.expert_head.bias[expert] = -1e4

    @torch.no_grad()
    def ignore(self, labels: list[int]) -> None:
        """The decoder is never trained with these labels, so their weights must not disturb it."""
        if self.sees_label:
            first = self.config.latent + CODE * self.config.decoder_sees_expert
            self.decoder.get_parameter("0.weight")[:, first:][:, labels] = 0

    @property
    def latent_width(self) -> int:
        return self.decoder.get_parameter("0.weight").shape[1]

    @property
    def sees_label(self) -> bool:
        return self.config.decoder_sees_label and self.classifier is not None

    def logits(self, images: Tensor, backend: str) -> Tensor:
        assert self.classifier is not None
        return ops.forward(self.classifier, images, backend)

    def one_hot(self, label: Tensor) -> Tensor:
        assert self.classifier is not None
        return one_hot(label, self.classifier[-1].out_features)

    def join(self, z: Tensor, expert_code: Tensor | None, label: Tensor | None) -> Tensor:
        parts = [part for part in (z, expert_code, label) if part is not None]
        return z if len(parts) == 1 else torch.cat(parts, 1)

    def conditioned(self, z: Tensor, expert: Tensor, label: Tensor) -> Tensor:
        """The latent for a known expert and label."""
        expert_code = self.codes[expert] if self.config.decoder_sees_expert else None
        return self.join(z, expert_code, self.one_hot(label) if self.sees_label else None)

    def encode(self, images: Tensor, backend: str, sampled: bool = False) -> Tensor:
        posterior = Posterior.of(ops.forward(self.encoder, images, backend))
        z = (
            posterior.mean + torch.randn_like(posterior.mean) * (posterior.log_variance / 2).exp()
            if sampled
            else posterior.mean
        )
        expert_code = self.expert_head(z).softmax(1) @ self.codes if self.config.decoder_sees_expert else None
        return self.join(z, expert_code, self.logits(images, backend).softmax(1) if self.sees_label else None)

    def decode(self, latent: Tensor, backend: str) -> Tensor:
        return ops.forward(self.decoder, latent, backend)

    def fit(
        self, images: Tensor, expert: Tensor, label: Tensor | None, backend: str, progress: Tensor | None = None
    ) -> Fit:
        """Eqs. 5.13 and 5.17, with the expert head's cross-entropy. Without `label`, the classifier infers it."""
        c = self.config
        posterior = Posterior.of(ops.forward(self.encoder, images, backend))
        z = posterior.sample()
        # Where all experts share one prior and the decoder is not told them, the head must not pull them apart.
        apart = c.prior != "zero" or c.decoder_sees_expert
        expert_logits = ops.forward(self.expert_head, z if apart else z.detach(), backend)
        loss = F.cross_entropy(expert_logits, expert, reduction="none")
        expert_code = class_code = None
        if c.decoder_sees_expert and c.gumbel:
            relaxed, divergence = gumbel(expert_logits)
            expert_code, loss = (relaxed @ self.codes).float(), loss + (0 if c.disentangle else divergence)
        elif c.decoder_sees_expert:
            expert_code = self.codes[expert]
        if self.sees_label and (c.gumbel or label is None):
            class_code, divergence = gumbel(self.logits(images, backend))
            loss = loss + divergence
        elif self.sees_label and label is not None:
            class_code = self.one_hot(label)
        output = self.decode(self.join(z, expert_code, class_code), backend)
        error = reconstruction_error(output, images, c.likelihood)
        divergence = posterior.divergence(None if c.prior == "zero" else self.centres[expert])
        return Fit(loss + vae_loss(error, divergence, c.kl_weight, progress if c.disentangle else None), error, output)

    def noise(self, count: int) -> Tensor:
        return draws.normal(count, self.config.latent, self.centres.device)
