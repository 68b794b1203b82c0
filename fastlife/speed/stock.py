"""The baselines of the ops: the same networks and maths in the fastest ways that stock PyTorch offers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastlife.speed.timing import Work
from fastlife.training.graphs import Captured

LAYOUTS = {"eager": torch.contiguous_format, "channels-last": torch.channels_last}
Score = Callable[[Tensor], Tensor]  # from one or several batches of images, one after another, to [n]


def in_layout(module: nn.Module, layout: torch.memory_format) -> Any:
    return copy.deepcopy(module).to(memory_format=layout)


def in_graph(work: Work, device: torch.device) -> Work:
    """As a CUDA graph, which takes away the cost of launching each kernel."""
    return Captured(lambda: {"result": work()}, device)


def _slopes(score: Score, images: Tensor) -> Tensor:
    """[n] the norm of each input gradient. torch.compile takes `torch.func.grad`, though not a double backward."""
    if torch.compiler.is_compiling():
        gradient = torch.func.grad(lambda x: score(x).sum())(images)
    else:
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(score(images).sum(), images, create_graph=True)
    return torch.linalg.vector_norm(gradient, dim=(1, 2, 3))


def critic_loss(score: Score, real: Tensor, fake: Tensor, mix: Tensor, weight: float) -> Tensor:
    """Real and fake share one pass. The mixed images have their own, so the double backward covers them alone."""
    slopes = _slopes(score, torch.lerp(fake.detach(), real, mix.view(-1, 1, 1, 1)))
    real_score, fake_score = score(torch.cat([real, fake])).chunk(2)
    return fake_score.mean() - real_score.mean() + weight * (slopes - 1).square().mean()


def r1_penalty(score: Score, images: Tensor, weight: float) -> Tensor:
    return weight / 2 * _slopes(score, images).square().mean()


def loop_forward(generators: Sequence[nn.Module], z: Tensor, expert: Tensor) -> Work:
    """The grouping is worked out beforehand, and the result is left sorted by expert: both favour this baseline."""
    groups = [(generator, z[expert == e]) for e, generator in enumerate(generators) if (expert == e).any()]
    return torch.no_grad()(lambda: torch.cat([generator(rows) for generator, rows in groups]))


def vmap_forward(generators: Sequence[nn.Module], z: Tensor, expert: Tensor) -> Work:
    """Ragged groups are padded beforehand."""
    padded = nn.utils.rnn.pad_sequence([z[expert == e] for e in range(len(generators))], batch_first=True)
    weights = {name: tensor.detach() for name, tensor in torch.func.stack_module_state(list(generators))[0].items()}
    run = torch.vmap(lambda own, rows: torch.func.functional_call(generators[0], own, rows))
    return torch.no_grad()(lambda: run(weights, padded))


class Factored(NamedTuple):
    """One set, or a stack of sets of one size. The covariance is factor^T factor."""

    mean: Tensor
    factor: Tensor
    trace: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Factored":
        """From the centred rows where those are few, and otherwise from Cholesky's factor."""
        x = features.double()
        mean, count = x.mean(-2), x.shape[-2]
        factor = (x - mean.unsqueeze(-2)).div_((count - 1) ** 0.5)
        if count > x.shape[-1]:
            return cls.of_moments(mean, factor.mT @ factor)
        return cls(mean, factor, torch.linalg.vector_norm(factor, dim=(-2, -1)).square())

    @classmethod
    def of_moments(cls, mean: Tensor, covariance: Tensor) -> "Factored":
        diagonal = covariance.diagonal(0, -2, -1)
        diagonal += 1e-12 * diagonal.max()  # a singular covariance would stop the factorisation
        return cls(mean, torch.linalg.cholesky(covariance, upper=True), diagonal.sum(-1))


def _roots_of_eigenvalues(product: Tensor) -> Tensor:
    return torch.linalg.eigvalsh(product @ product.mT).clamp(min=0).sqrt()


SINGULAR_VALUES = {"small SVD": torch.linalg.svdvals, "small eigenvalues": _roots_of_eigenvalues}


def factored_distance(known: Factored, new: Factored, singular_values: Callable[[Tensor], Tensor]) -> Tensor:
    """fastlife's own algorithm, batched over the known sets."""
    overlap = singular_values(known.factor @ new.factor.mT).sum(-1)
    return (known.mean - new.mean).square().sum(-1) + known.trace + new.trace - 2 * overlap
