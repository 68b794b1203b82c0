"""The gradient penalties: the WGAN-GP critic loss (thesis eq. 5.2), and R1."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from fastlife.errors import InputError
from fastlife.ops import closed_form, network
from fastlife.ops.chain import Chain
from fastlife.ops.layers import NotPlain
from fastlife.ops.recorder import Recorder

_attention_choice = threading.RLock()  # PyTorch has one for all threads


def wgan_gp_loss(
    critic: nn.Module,
    real: Tensor,
    fake: Tensor,
    mix: Tensor | None = None,
    weight: float = 10.0,
    backend: str = "auto",
    labels: Tensor | None = None,
) -> Tensor:
    """mean D(fake) - mean D(real) + weight * mean (|grad D(mixed)| - 1)^2, differentiable for the critic.

    `mix` [N] is the share of `real` in each mixed image, uniform by default. The images are constants.
    With `labels` [N, ...], D(x) is `critic(x, labels)`. Where the critic gives a patch of scores, D is their mean.
    """
    _require_batch(fake)
    return wgan_gp(critic, real, fake.detach(), mix, weight, backend, labels=labels)[0]


def r1_penalty(
    critic: nn.Module, images: Tensor, weight: float = 10.0, backend: str = "auto", labels: Tensor | None = None
) -> Tensor:
    """weight / 2 * mean |grad D(images)|^2, differentiable for the critic. On generated images, it is R2."""
    _require_batch(images)
    d, differentiable = _Critic(critic, images, backend, labels, None), torch.is_grad_enabled()
    with torch.inference_mode(False):  # which turns gradients on
        images = _for_autograd(images).requires_grad_()
        gradient = _input_gradient(d.twice_differentiable(images, whole=False), images)
        penalty = weight / 2 * gradient.square().sum() / len(images)
    return penalty if differentiable else penalty.detach()


def wgan_gp(
    critic: nn.Module,
    real: Tensor,
    fake: Tensor,
    mix: Tensor | None = None,
    weight: float = 10.0,
    backend: str = "auto",
    condition: Tensor | None = None,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The critic's loss, and the gradient of mean D(fake) for `fake` where it requires one.

    With `condition` [N, outputs], an image's score is the critic's output projected on its row.
    """
    _require_batch(real)
    if real.shape != fake.shape:
        raise InputError(f"real is {list(real.shape)} and fake is {list(fake.shape)}; give two batches of one shape")
    if mix is None:
        mix = torch.rand(len(real), dtype=real.dtype, device=real.device)
    if not isinstance(mix, Tensor) or mix.shape != real.shape[:1]:
        raise InputError(f"give mix as a tensor with one share for each of the {len(real)} images")
    d, differentiable = _Critic(critic, real, backend, labels, condition), torch.is_grad_enabled()

    with torch.inference_mode(False), parametrize.cached():
        real, fake = _for_autograd(real), _for_autograd(fake).to(real).requires_grad_(fake.requires_grad)
        share = mix.detach().to(real).view(-1, *[1] * (real.ndim - 1))
        mixed = torch.lerp(fake.detach(), real, share).requires_grad_()
        found = d.twice_differentiable(mixed, whole=True)
        if isinstance(found, Chain):
            projection = _projection(found.plan.result, real, condition)
            loss, fake_gradient = closed_form.wgan_gp(found, real, fake, mixed, projection, weight)
        else:
            norms = torch.linalg.vector_norm(_input_gradient(found, mixed).flatten(1), dim=1)
            with _no_power_iteration(critic):
                fake_score, real_score = d.scores(fake).mean(), d.scores(real).mean()
            loss = fake_score - real_score + weight * (norms - 1).square().mean()
            fake_gradient = torch.autograd.grad(fake_score, fake, retain_graph=True)[0] if fake.requires_grad else None
    return loss if differentiable else loss.detach(), fake_gradient if fake.requires_grad else None


def _require_batch(images: Any) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"the images are a {type(images).__name__}; give a tensor")
    if images.ndim < 2 or not len(images) or not images.is_floating_point():
        raise InputError(f"the images are {images.dtype} {list(images.shape)}; give a batch of floats")


def _for_autograd(x: Tensor) -> Tensor:
    """The same values as a constant. Autograd cannot keep a tensor that was made in inference mode."""
    with torch.inference_mode(False):
        return x.clone() if x.is_inference() else x.detach()


def _input_gradient(scores: Any, images: Tensor) -> Tensor:
    return torch.autograd.grad(scores.sum(), images, create_graph=True)[0]


def _projection(output: tuple[int, ...], images: Tensor, condition: Tensor | None) -> Tensor:
    """[N, outputs] the weight of each of the critic's outputs in an image's score. `output` is their shape."""
    count = torch.Size(output).numel()
    if condition is not None and condition.shape[1] == count:
        return condition
    if condition is None and (count == 1 or (len(output) == 3 and output[0] == 1)):
        return images.new_full((len(images), count), 1 / count)
    raise InputError(
        f"the critic gives {['n', *output]}; end it with a layer that gives one score, or a patch [n, 1, height, width]"
    )


@contextlib.contextmanager
def _no_power_iteration(critic: nn.Module) -> Iterator[None]:
    """`nn.utils.spectral_norm` would give each pass another critic. `parametrize.cached` stops its successor's."""
    normed = [layer for layer in critic.modules() if layer.training and "weight_u" in layer._buffers]
    for layer in normed:
        layer.training = False
    try:
        yield
    finally:
        for layer in normed:
            layer.training = True


class _Critic:
    def __init__(
        self, module: nn.Module, images: Tensor, backend: str, labels: Tensor | None, condition: Tensor | None
    ) -> None:
        network.require_module(module)
        if any(isinstance(layer, _BatchNorm) for layer in module.modules()):
            raise InputError(
                "the critic has batch norm, which in training couples the samples whose gradients the penalty treats "
                "one by one; remove it, or use LayerNorm or GroupNorm"
            )
        if labels is not None and (not isinstance(labels, Tensor) or labels.shape[:1] != images.shape[:1]):
            raise InputError(f"give the labels as a tensor with a row for each of the {len(images)} images")
        self.module, self.backend, self.condition = module, backend, condition
        self.others = [] if labels is None else [_for_autograd(labels) if labels.is_inference() else labels]

    def _scores(self, output: Any, images: Tensor) -> Tensor:
        if not isinstance(output, Tensor):
            raise InputError(f"the critic gives a {type(output).__name__}; it must give one tensor of scores")
        if output.shape[:1] != images.shape[:1]:
            raise InputError(f"the critic gives {list(output.shape)}; it must score each of the {len(images)} images")
        projection = _projection(output.shape[1:], images, self.condition)
        return (output.reshape(len(images), -1).to(images.dtype) * projection).sum(1)

    def scores(self, images: Tensor) -> Tensor:
        return self._scores(network.forward(self.module, (images, *self.others), self.backend), images)

    def twice_differentiable(self, images: Tensor, whole: bool) -> Tensor | Chain:
        """The scores. With `whole`, a critic that is one run of layers comes back as a chain instead, not yet run."""
        survey = network.Survey(self.module)
        name = survey.backend(self.backend, images)

        def start(defer: bool) -> Recorder:
            return Recorder(name, images, self.backend == "auto", defer, twice=True)

        def finish(recorder: Recorder, output: Any) -> Tensor | Chain:
            network.note_capture(survey, recorder)
            if whole and len(recorder.pending()) == 1:
                with contextlib.suppress(NotPlain):
                    return recorder.chain(network.whole_plan(output, images), 3 * len(images))
            recorder.release()
            return self._scores(output, images)

        with _attention_choice, sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            if name == "reference":
                return self._scores(self.module(images, *self.others), images)
            return network.watched(self.module, survey, (images, *self.others), start, finish)
