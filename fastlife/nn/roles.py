"""Builds the network for each role: from the user's module if there is one, and otherwise from a family."""

from collections.abc import Mapping

import torch
from torch import nn

from fastlife.errors import look_up
from fastlife.nn import users
from fastlife.nn.families import NETWORKS, Builder
from fastlife.nn.network import Network


class Networks(nn.Module):
    """It keeps the user's modules as they were given, so that a run builds the same networks after it is reopened."""

    def __init__(
        self, family: str, size: int, channels: int, device: torch.device, backend: str, given: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        self.family = look_up(NETWORKS, "network", family)
        self.size, self.channels, self.device, self.backend = size, channels, device, backend
        self.given = users.copies(given)

    def try_given(self, generator_latent: int) -> None:
        """Refuses now a module that would not fit when its turn comes."""
        if "generator" in self.given:
            users.generator(self.given["generator"], self._image, generator_latent)
        for role in {"critic", "classifier"} & set(self.given):
            users.features(role, self.given[role], self._image)

    def wrapped(self, *layers: nn.Module, users: bool = False) -> Network:
        return Network(nn.Sequential(*layers).to(self.device), self.backend, users)

    def _built(self, builder: Builder, width: int, vector: int) -> Network:
        return self.wrapped(*builder(self.size, self.channels, width, vector))

    @property
    def _image(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size

    def encoder(self, width: int, latent: int) -> Network:
        """The student's: images to means, then log-variances."""
        if "encoder" in self.given:
            return self.wrapped(users.encoder(self.given["encoder"], self._image, latent), users=True)
        return self.expert_encoder(width, latent)

    def expert_encoder(self, width: int, latent: int) -> Network:
        return self._built(self.family.encoder, width, 2 * latent)

    def decoder(self, width: int, latent: int, condition: int | None = None) -> Network:
        """With `condition`, it reads that many more values after the latent, and can grow further inputs."""
        if "decoder" not in self.given:
            return self._built(self.family.decoder, width, latent + (condition or 0))
        decoder = users.decoder(self.given["decoder"], self._image, latent)
        if condition is None:
            return self.wrapped(decoder, users=True)
        return self.wrapped(users.adapter(latent, condition, latent), decoder, users=True)

    def generator(self, width: int, latent: int, condition: int) -> Network:
        if "generator" not in self.given:
            return self._built(self.family.decoder, width, latent + condition)
        generator, inputs = users.generator(self.given["generator"], self._image, latent)
        return self.wrapped(users.adapter(latent, condition, inputs), generator, users=True)

    def critic(self, width: int, outputs: int) -> Network:
        if "critic" in self.given:
            return self._on_features("critic", outputs)
        return self._built(self.family.encoder, width, outputs)

    def classifier(self, width: int, labels: int, like_encoder: bool) -> Network:
        if "classifier" in self.given:
            return self._on_features("classifier", labels)
        builder = self.family.encoder if like_encoder else self.family.classifier or self.family.encoder
        return self._built(builder, width, labels)

    def _on_features(self, role: str, outputs: int) -> Network:
        module, features = users.features(role, self.given[role], self._image)
        return self.wrapped(module, nn.Linear(features, outputs), users=True)
