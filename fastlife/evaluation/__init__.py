"""Measuring a learner, and the report."""

from fastlife.evaluation.continual import accuracy_matrix, interpolation_error, summarise, transfer_curve
from fastlife.evaluation.metrics import evaluate

__all__ = ["accuracy_matrix", "evaluate", "interpolation_error", "summarise", "transfer_curve"]
