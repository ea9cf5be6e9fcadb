"""Tells models apart by their weights, since names mislead: a trainer's checkpoints all share one."""

import hashlib

import torch

from sdfast.models import Model
from sdfast.models.lora import split_weight

_SAMPLE = 1024  # values of each matrix


def fingerprint(model: Model) -> str:
    """Reads only signs, which are the same in every precision, and no names, which libraries change."""
    networks = [part for part in model.pipe.components.values() if isinstance(part, torch.nn.Module)]
    signs = [
        weight.flatten()[:_SAMPLE].signbit().cpu().numpy().tobytes()
        for network in networks
        for weight in network.parameters()
        if weight.ndim > 1
    ]
    strengths = [split_weight(lora)[1] for lora in model.own_loras + model.loras]
    return hashlib.sha256(b"".join(sorted(signs)) + repr(strengths).encode()).hexdigest()
