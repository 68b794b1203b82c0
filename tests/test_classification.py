"""What a task's real images teach a classifier, where generated ones stand in for them."""

import pytest
import torch

from fastlife.replay.batches import Batches, WithinTask
from fastlife.students.classification import ClassifierLoss, ClassifierSettings
from helpers import taught


def test_real_images_teach_only_their_own_tasks_labels_apart():
    """So a classifier gains nothing from noticing that they are real, and naming the newest task for that."""
    table, logits = taught("gmm").state.table(), torch.randn(8, 4, requires_grad=True)
    batches = Batches([], table, 1, within_task=WithinTask(4, torch.tensor([2, 3]), torch.tensor([0, 1])))
    loss = ClassifierLoss(lambda images: logits, ClassifierSettings(), batches)
    (gradient,) = torch.autograd.grad(loss(torch.rand(8, 3, 32, 32), torch.tensor([2, 3] * 4)), logits)
    pull_to_the_task = gradient[:, 2:].sum(1).abs()
    assert pull_to_the_task[:4].max() < 1e-6 < pull_to_the_task[4:].min()
    assert gradient[:4, 2:].abs().min() > 1e-6


@pytest.mark.parametrize(("strays", "taught_apart"), [(0, True), (1, True), (3, False)])
def test_beside_a_gan_they_teach_all_labels_apart_only_while_few_stray(strays, taught_apart):
    logits = torch.tensor([0.0, 0, 1, 0]).repeat(80, 1)
    logits[:strays, 0] = 2
    logits.requires_grad_()
    within_task = WithinTask(40, torch.tensor([2, 3]), torch.tensor([0, 1]))
    batches = Batches([], taught("gmm", steps=1).state.table(), 1, within_task=within_task)
    loss = ClassifierLoss(lambda images: logits, ClassifierSettings(), batches, narrow=True)
    (gradient,) = torch.autograd.grad(loss(torch.rand(80, 3, 32, 32), torch.tensor([2, 3] * 40)), logits)
    assert bool((gradient[:40, :2] > 0).all()) == taught_apart


@pytest.mark.parametrize("photographs", [True, False])
def test_only_photographs_hold_the_old_labels_to_their_earlier_answers(photographs):
    table, logits = taught("gmm", steps=1).state.table(), torch.randn(8, 4, requires_grad=True)
    batches = Batches([], table, 1, within_task=WithinTask(4, torch.tensor([2, 3]), torch.tensor([0, 1])))
    known = torch.tensor([True, True, False, False])
    loss = ClassifierLoss(lambda images: images[:, 0, 0, :4], ClassifierSettings(), batches, known, False, photographs)
    loss.network = lambda images: logits  # it has moved since the task began
    (gradient,) = torch.autograd.grad(loss(torch.rand(8, 3, 32, 32), torch.tensor([2, 3] * 4)), logits)
    assert bool(gradient[:4, :2].any()) == photographs
