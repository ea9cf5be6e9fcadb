"""Stand-ins for the `forward` of diffusers' networks: the same arguments and results, on fused layers."""

import inspect
import logging
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor

from sdfast.backends import create_backend, why_no_kernels
from sdfast.backends.graphs import GraphCache
from sdfast.backends.reference import Backend, channels_first, channels_last
from sdfast.blocks.layout import reorder, wide_conv_weights
from sdfast.blocks.networks import ControlNet, Decoder, Network, TinyDecoder, UNet
from sdfast.blocks.packing import Packer, Unsupported, require
from sdfast.blocks.watch import Watch

logger = logging.getLogger("sdfast")


@dataclass
class Accelerator:
    """What the networks of one pipeline share."""

    backend_name: str | None = None
    force: bool = False
    graphs: GraphCache = field(default_factory=GraphCache)
    backends: dict[tuple[torch.device, torch.dtype], Backend] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)  # everything so far that ran on stock code, and why

    def backend_for(self, weight: Tensor) -> Backend:
        place = (weight.device, weight.dtype)
        if place not in self.backends:
            self.backends[place] = create_backend(self.backend_name, *place, self.force)
            if self.backend_name is None and weight.is_cuda and (obstacle := why_no_kernels(*place)):
                self.report(f"PyTorch's operations stand in for the CUDA kernels: {obstacle}")
        return self.backends[place]

    def report(self, fallback: str) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            logger.warning(fallback)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied pipeline starts with empty caches."""
        return Accelerator, (self.backend_name, self.force)


class FusedForward:
    """Set as an instance's `forward`, which leaves its class, config and state dict as they are."""

    network_type: ClassVar[type[Network]]

    def __init__(self, model: Any, accelerator: Accelerator) -> None:
        self.model, self.accelerator = model, accelerator
        self.stock_forward = type(model).forward.__get__(model)
        self.signature = inspect.signature(self.stock_forward)
        self.reordered: list[Tensor] = []
        self.watch: Watch | None = None
        self._lora_scale = 1.0
        self._packed: Network | str = ""  # or why the model cannot be packed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.accelerator)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.signature.bind(*args, **kwargs).arguments
        try:
            require(not torch.is_grad_enabled(), "gradients are enabled")
            require(
                not (next(iter(arguments.values())).is_cuda and torch.is_autocast_enabled()), "autocast is on"
            )
            return self.run(**{name: value for name, value in arguments.items() if value is not None})
        except Unsupported as reason:
            self.accelerator.report(f"{type(self.model).__name__} runs on stock code: {reason}")
        return self.stock_forward(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def network(self, lora_scale: float = 1.0, look_for_changes: bool = True) -> Any:
        """The fused network, packed anew if the model has changed. Raises Unsupported if there is none."""
        require(not hasattr(self.model, "_hf_hook"), "its weights are offloaded")
        if (
            self.watch is None
            or lora_scale != self._lora_scale
            or (look_for_changes and self.watch.changed())
        ):
            self._pack(lora_scale)
        if isinstance(self._packed, str):
            raise Unsupported(self._packed)
        require(lora_scale == 1 or not self._packed.fallbacks, "a LoRA scale for layers that stay stock")
        return self._packed

    def _pack(self, lora_scale: float) -> None:
        if self.watch is not None:  # before the first packing, all graphs are other networks'
            self.accelerator.graphs.clear()
        self.watch, self._packed = None, ""
        weights = wide_conv_weights(self.model)
        reorder(weights, torch.channels_last)
        self.reordered += weights
        packer = Packer(self.accelerator.backend_for(next(self.model.parameters())), lora_scale)
        try:
            self._packed = self.network_type(self.model, packer)
        except Unsupported as reason:
            self._packed = str(reason)
        for fallback in packer.fallbacks:
            self.accelerator.report(f"layers of {type(self.model).__name__} run on stock code: {fallback}")
        self.watch, self._lora_scale = Watch(self.model), lora_scale

    def _network_for_call(self, cross_attention_kwargs: dict[str, Any] | None, others: dict[str, Any]) -> Any:
        """One that graphs can record may be outdated, which `_replay` finds out."""
        options = dict(cross_attention_kwargs or {})
        lora_scale = options.pop("scale", 1.0)
        require(not (options or others), f"the call passes {', '.join([*options, *others])}")
        capturable = isinstance(self._packed, Network) and self._packed.capturable
        return self.network(lora_scale, look_for_changes=not capturable)

    def _replay(self, network: Any, **inputs: Any) -> Any:
        """Looking for changes takes as long as a step, so a known graph starts first, in the hope of none."""
        graphs = self.accelerator.graphs
        if network.capturable:
            if graphs.has(network.forward, **inputs):
                outputs = graphs.bind(network.forward, **inputs)()
                if self.watch and not self.watch.changed():
                    return outputs
            network = self.network(self._lora_scale)
        return graphs.bind(network.forward, network.capturable, **inputs)()


def embed_time(model: Any, timesteps: Tensor | float, condition: Tensor | None = None) -> Tensor:
    """[timesteps, width]: one row serves a whole batch that shares its timestep."""
    weight = model.conv_in.weight
    waves = model.time_proj(torch.as_tensor(timesteps, device=weight.device).flatten())
    return model.time_embedding(waves.to(weight.dtype), condition)


def residual_fade(residuals: int, guess_mode: bool) -> Tensor:
    """In guess mode the scribble steers the fine levels less than the coarse ones."""
    return torch.logspace(-1, 0, residuals) if guess_mode else torch.ones(residuals)


class UNetForward(FusedForward):
    network_type = UNet

    def run(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        encoder_hidden_states: Tensor | None = None,
        timestep_cond: Tensor | None = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        added_cond_kwargs: dict[str, Any] | None = None,
        down_block_additional_residuals: tuple[Tensor, ...] = (),
        mid_block_additional_residual: Tensor | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        model, text = self.model, encoder_hidden_states
        network = self._network_for_call(cross_attention_kwargs, others)
        require(text is not None and model.encoder_hid_proj is None, "conditioning other than text")
        require(model.config.addition_embed_type != "image_hint", "an image hint")
        residuals = list(down_block_additional_residuals)
        require(bool(residuals) == (mid_block_additional_residual is not None), "an adapter's residuals")
        if mid_block_additional_residual is not None:
            residuals.append(mid_block_additional_residual)

        require(model.class_embedding is None, "class labels")
        time = embed_time(model, timestep, timestep_cond)
        if (addition := model.get_aug_embed(time, text, added_cond_kwargs)) is not None:
            time = time + addition
        if model.time_embed_act is not None:
            time = model.time_embed_act(time)

        residuals = [channels_last(residual) for residual in residuals]
        output = self._replay(
            network, latents=channels_last(sample), time=time, text=text, residuals=residuals
        )
        output = channels_first(output).contiguous()
        return UNet2DConditionOutput(sample=output) if return_dict else (output,)


class ControlNetForward(FusedForward):
    network_type = ControlNet

    def run(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        encoder_hidden_states: Tensor,
        controlnet_cond: Tensor,
        conditioning_scale: float = 1.0,
        cross_attention_kwargs: dict[str, Any] | None = None,
        guess_mode: bool = False,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        network = self._network_for_call(cross_attention_kwargs, others)
        require(isinstance(conditioning_scale, int | float), "a tensor as the conditioning scale")
        scales = residual_fade(len(network.outputs), guess_mode) * conditioning_scale
        outputs = self._replay(
            network,
            latents=channels_last(sample),
            time=embed_time(self.model, timestep),
            text=encoder_hidden_states,
            control=channels_last(controlnet_cond),
            scales=scales[:, None].repeat(1, len(sample)).to(sample.device),
        )
        *down, middle = map(channels_first, outputs)
        return ControlNetOutput(down, middle) if return_dict else (down, middle)


class DecoderForward(FusedForward):
    network_type: ClassVar[type[Network]] = Decoder

    def run(self, sample: Tensor, **others: Any) -> Tensor:
        network = self._network_for_call(None, others)
        # One image fills the GPU, and its activations are the pipeline's peak of memory.
        images = [self._replay(network, latents=latents) for latents in channels_last(sample).split(1)]
        return channels_first(torch.cat(images)).contiguous()


class TinyDecoderForward(DecoderForward):
    network_type = TinyDecoder

    def run(self, x: Tensor, **others: Any) -> Tensor:  # type: ignore[override]
        """Diffusers gives this decoder's argument another name."""
        return super().run(x, **others)
