"""Runs a VAE's encoder or decoder in the memory that was planned for it."""

import torch
from torch import Tensor

from sdfast import memory
from sdfast.backends.graphs import GraphCache
from sdfast.backends.layout import channels_first, channels_last
from sdfast.backends.strips import Strips
from sdfast.networks.vae import Coder

IN_STRIPS = "Memory is short, so the VAE worked in strips, with PyTorch's operations for its norms."


def code_images(graphs: GraphCache, coder: Coder, images: Tensor, mode: memory.VaeMode) -> Tensor:
    """Channels-first images, in turn: one alone is the peak of memory."""
    if mode in ("alone", "strips"):
        graphs.clear()
        memory.release()
    ops = Strips(coder.ops, coder.device) if mode == "strips" and not coder.hosts_blocks else coder.ops
    outputs = [
        graphs.run(coder.forward, x=x) if mode == "graph" else coder.forward(ops, x).to(coder.device)
        for x in channels_last(images.to(coder.dtype)).split(1)
    ]
    return channels_first(torch.cat(outputs))
