"""The usual student: one small VAE for all domains, with an expert head and, given labels, a classifier."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.config import Config, choice, number
from fastlife.nn import Network, Networks
from fastlife.replay.batches import Batches
from fastlife.students.augmentation import shifted_and_mirrored
from fastlife.students.classification import ClassifierSettings
from fastlife.students.prior import Prior
from fastlife.students.protocol import Fit
from fastlife.training.adam import Adam, Trainable, minimise
from fastlife.training.muon import Muon, hidden_weights
from fastlife.training.objective import Losses, Objective
from fastlife.training.settings import TrainingSettings
from fastlife.training.vae import Posterior, RisingCapacity, WeightedDivergence, reconstruction_error

MUON_RATE = 5  # as a multiple of `learning_rate`


@dataclass(frozen=True)
class AutoencoderSettings:
    student_width: int = number(32, 2, 512)
    latent: int = number(64, 1, 1024)
    kl_weight: float = number(0.1, 0, 1e4)
    likelihood: str = choice("gaussian", "spectral", "bernoulli")
    prior: str = choice("bounded", "index", "zero")
    prior_rank: int = number(16, 1, 1024)
    disentangle: bool = False

    @property
    def for_photographs(self) -> bool:
        """The spectral loss comes with Muon, shifted and mirrored images, and sharpened samples."""
        return self.likelihood == "spectral"


class Autoencoder(Trainable):
    Settings: ClassVar[type] = AutoencoderSettings
    centres: Tensor  # [expert ids, z] the mean of each expert's prior

    def __init__(self, config: Config, networks: Networks, condition: int | None = None) -> None:
        """`condition` is the width of what the decoder reads after z."""
        super().__init__(networks.backend)
        self.settings = s = config.of(AutoencoderSettings)
        self.learning_rate = config.of(TrainingSettings).learning_rate
        self.classifier_settings, self.build_classifier = config.of(ClassifierSettings), networks.classifier
        self.regulariser = RisingCapacity() if s.disentangle else WeightedDivergence(s.kl_weight)
        self.z_width = s.latent
        self.encoder = networks.encoder(s.student_width, s.latent)
        self.decoder = networks.decoder(s.student_width, s.latent, condition)
        self.expert_head = networks.wrapped(nn.Linear(s.latent, 1))  # q(e | z)
        self.classifier: Network | None = None
        self.prior = Prior(s.prior_rank)
        self.register_buffer("centres", torch.empty(0, s.latent))

    @property
    def latent_width(self) -> int:
        return self.z_width

    @property
    def trains_classifier(self) -> bool:
        return False

    @property
    def reads_labels(self) -> bool:
        return False

    def add_expert(self, expert: int) -> None:
        centre = {
            "bounded": 4 * F.normalize(torch.randn(self.z_width), dim=0),
            "index": torch.full((self.z_width,), float(expert)),  # eq. 5.12
            "zero": torch.zeros(self.z_width),
        }[self.settings.prior]
        self.centres = torch.cat([self.centres, centre[None].to(self.centres)])

    def grow(self, experts: int, labels: int) -> None:
        for expert in range(len(self.centres), experts):
            self.add_expert(expert)
        self.expert_head.grow_outputs(experts)
        if labels:
            self.classifier = self.classifier_settings.grown(self.classifier, labels, self.build_classifier)

    @torch.no_grad()
    def retire(self, expert: int) -> None:
        self.expert_head.get_parameter("layers.0.bias")[expert] = -1e4

    def ignore(self, labels: list[int]) -> None:
        """This decoder sees none."""

    def encode(self, images: Tensor, sampled: bool = False) -> Tensor:
        output = self.encoder(images)
        return Posterior.of(output).sample() if sampled else output[:, : self.z_width]

    def experts_differ(self) -> bool:
        """Whether z may tell the experts apart. Where it may not, the expert head must not pull them apart."""
        return self.settings.prior != "zero"

    def decoder_input(self, images: Tensor, z: Tensor, expert: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor]:
        """In training: the latent, and [n] the loss of what is inferred from z."""
        logits = self.expert_head(z if self.experts_differ() else z.detach())
        return z, F.cross_entropy(logits, expert, reduction="none")

    def elbo(self, images: Tensor, expert: Tensor, label: Tensor | None, progress: Tensor | None = None) -> Fit:
        """Eq. 5.13, with the expert head's cross-entropy."""
        posterior = Posterior.of(self.encoder(images))
        latent, inference_loss = self.decoder_input(images, posterior.sample(), expert, label)
        output = self.decoder(latent)
        error = reconstruction_error(output, images, self.settings.likelihood)
        divergence = posterior.divergence(None if self.settings.prior == "zero" else self.centres[expert])
        regulariser = WeightedDivergence(self.settings.kl_weight) if progress is None else self.regulariser
        loss = inference_loss + regulariser(error, divergence, progress)
        if self.settings.likelihood == "spectral":  # its own scale would mean nothing in a report
            error = reconstruction_error(output.detach(), images)
        return Fit(loss, error, output)

    def varied(self, images: Tensor) -> Tensor:
        """The images to train on. Unmoved, the details of a striking photo would be learnt by heart."""
        return shifted_and_mirrored(images) if self.settings.for_photographs else images

    def optimisers(self, *others: Network) -> list[Adam]:
        """Adam, and for photographs Muon, which learns their detail in fewer updates."""
        networks = [self.encoder, self.decoder, self.expert_head, *others]
        hidden = hidden_weights([self.encoder, self.decoder]) if self.settings.for_photographs else set()
        rest = {parameter for network in networks for parameter in network.parameters()} - hidden
        adam = Adam(self, "student", networks, self.learning_rate, among=rest)
        return [adam, Muon(self, "muon", networks, MUON_RATE * self.learning_rate, hidden)] if hidden else [adam]

    def objective(self, batches: Batches) -> Objective:
        optimisers = self.optimisers()

        def step(progress: Tensor) -> Losses:
            images, rows = batches()
            fit = self.elbo(self.varied(images), batches.table.expert_of(rows), None, progress)
            loss = fit.loss.mean()
            minimise(loss, optimisers)
            return losses(loss, fit, batches)

        return Objective(step, optimisers, batches)


def losses(loss: Tensor, fit: Fit, batches: Batches) -> Losses:
    """What a student's step reports. The MSE is on the task's own images, if the batch has any."""
    return {"student": loss, "mse": fit.error[: batches.new_here or None].mean()}
