"""Networks, as nn.Sequential of plain layers so that they run on the kernels."""

from fastlife.nn.growing import grow, pad_to
from fastlife.nn.networks import NETWORKS, Family, classifier_for, family, start_at

__all__ = ["NETWORKS", "Family", "classifier_for", "family", "grow", "pad_to", "start_at"]
