"""Making a pipeline plain stock code in host memory, and handing it to diffusers' offloading."""

from typing import Any

import torch

from sdfast.models.pipeline import networks
from sdfast.models.residence import Residence
from sdfast.models.upcast import waive_upcast


def take_over(pipe: Any, residence: Residence) -> None:
    """Undoes `accelerate` and any offloading, and clears the GPU for the packed weights."""
    for network in networks(pipe):
        for module in (network, *network.children(), *getattr(network, "nets", ())):
            if tracker := vars(module).get("_apply"):  # which only `accelerate` sets
                tracker.detach()
    waive_upcast(pipe, False)
    stop_offloading(pipe, residence)


def offload(pipe: Any, device: torch.device) -> Any:
    """Diffusers then moves each network to the GPU only while it works."""
    # A network sends back the one before it, and denoising ends by sending back all. The VAE comes first
    # because the engine decodes after that, so the next picture's text encoder has to clear it away.
    pipe.model_cpu_offload_seq = "vae->safety_checker->text_encoder->text_encoder_2->unet"
    pipe.enable_model_cpu_offload(device=device)
    return pipe


def stop_offloading(pipe: Any, residence: Residence) -> None:
    hooked = [
        module for network in networks(pipe) for module in network.modules() if hasattr(module, "_hf_hook")
    ]
    pipe.remove_all_hooks()
    for module in hooked:
        if getattr(module.forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)  # a removed hook leaves it behind
    for network in networks(pipe):
        residence.send_home(network)
