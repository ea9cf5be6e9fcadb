"""Stand-ins for the `forward` of diffusers' networks: the same arguments and results, on fused layers."""

import inspect
from functools import cache
from typing import Any

import torch
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from sdfast.adapter.tracker import Tracker
from sdfast.backends.reference import channels_first, channels_last
from sdfast.blocks.packing import Unsupported, require
from sdfast.errors import KernelError
from sdfast.models.upcast import in_float32
from sdfast.sampling.packed import Owner, code_images

_signature = cache(inspect.signature)


class FusedForward:
    """Set as an instance's `forward`, which leaves its class, config and state dict as they are."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.stock_forward)

    @property
    def stock_forward(self) -> Any:
        return type(self.tracker.module).forward.__get__(self.tracker.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracker = self.tracker
        if tracker.stands_aside:
            return self.run_stock(*args, **kwargs)
        _, *given = _signature(type(tracker.module).forward).bind(None, *args, **kwargs).arguments.items()
        try:
            require(not torch.is_grad_enabled(), "gradients are enabled")
            require(not (given[0][1].is_cuda and torch.is_autocast_enabled()), "autocast is on")
            return self.run(**{name: value for name, value in given if value is not None})
        except Unsupported as reason:
            tracker.accelerator.report(f"{type(tracker.module).__name__} runs on stock code: {reason}")
        except KernelError as error:
            tracker.accelerator.do_without_kernels(error)
            return self(*args, **kwargs)
        tracker.keep_originals()
        return self.run_stock(*args, **kwargs)

    def run_stock(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock_forward(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _network(self, cross_attention_kwargs: dict[str, Any] | None, others: dict[str, Any]) -> Any:
        options = dict(cross_attention_kwargs or {})
        lora_scale = options.pop("scale", 1.0)
        require(not (options or others), f"the call passes {', '.join([*options, *others])}")
        return self.tracker.network(lora_scale)

    def _run(self, network: Any, **inputs: Any) -> Any:
        return self.tracker.accelerator.graphs_for(network.device).run(network.forward, **inputs)


class UNetForward(FusedForward):
    def run(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        encoder_hidden_states: Tensor,
        timestep_cond: Tensor | None = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        added_cond_kwargs: dict[str, Any] | None = None,
        down_block_additional_residuals: tuple[Tensor, ...] = (),
        mid_block_additional_residual: Tensor | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        residuals = list(down_block_additional_residuals)
        require(bool(residuals) == (mid_block_additional_residual is not None), "an adapter's residuals")
        if mid_block_additional_residual is not None:
            residuals.append(mid_block_additional_residual)
        network = self._network(cross_attention_kwargs, others)
        output = self._run(
            network,
            latents=channels_last(sample),
            time=network.add_to_time(network.embed_time(timestep, timestep_cond), added_cond_kwargs),
            text=encoder_hidden_states.contiguous(),
            residuals=[channels_last(residual) for residual in residuals],
            adapter=network.adapter_inputs(added_cond_kwargs),
        )
        output = channels_first(output).contiguous()
        return UNet2DConditionOutput(sample=output) if return_dict else (output,)


class ControlNetForward(FusedForward):
    def run(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        encoder_hidden_states: Tensor,
        controlnet_cond: Tensor,
        conditioning_scale: float = 1.0,
        cross_attention_kwargs: dict[str, Any] | None = None,
        added_cond_kwargs: dict[str, Any] | None = None,
        guess_mode: bool = False,
        return_dict: bool = True,
        hint_options: dict[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        network = self._network(cross_attention_kwargs, others)
        require(isinstance(conditioning_scale, int | float), "a tensor as the conditioning scale")
        scales = network.fade(guess_mode) * conditioning_scale
        outputs = self._run(
            network,
            latents=channels_last(sample),
            time=network.add_to_time(network.embed_time(timestep), added_cond_kwargs),
            text=encoder_hidden_states.contiguous(),
            control=channels_last(controlnet_cond),
            scales=scales[:, None].repeat(1, len(sample)).to(sample.device),
            **hint_options or {},
        )
        *down, middle = map(channels_first, outputs)
        return ControlNetOutput(down, middle) if return_dict else (down, middle)


class UnionForward(ControlNetForward):
    def run(  # type: ignore[override]
        self,
        controlnet_cond: list[Tensor],
        control_type: Tensor,
        control_type_idx: list[int],
        conditioning_scale: float | list[float] = 1.0,
        added_cond_kwargs: dict[str, Any] | None = None,
        from_multi: bool = False,
        **others: Any,
    ) -> Any:
        """One map's scale applies to the residuals. Several maps are weighted by theirs instead."""
        count = len(control_type_idx)
        scales = conditioning_scale if isinstance(conditioning_scale, list) else [conditioning_scale] * count
        require(
            len(controlnet_cond) == len(scales) == count, "another number of maps than of modes or scales"
        )
        require(all(isinstance(scale, int | float) for scale in scales), "a tensor as the conditioning scale")
        maps, weighted = torch.cat(controlnet_cond), count > 1 and not from_multi
        return super().run(
            controlnet_cond=maps,
            conditioning_scale=1.0 if weighted else scales[0],
            added_cond_kwargs=(added_cond_kwargs or {}) | {"control_type": control_type},
            hint_options={
                "modes": tuple(control_type_idx),
                "weights": maps.new_tensor(scales) if weighted else None,
            },
            **others,
        )


class CoderForward(FusedForward):
    def run(self, sample: Tensor | None = None, x: Tensor | None = None, **others: Any) -> Tensor:
        """TAESD calls its input `x`."""
        network, images = self._network(None, others), x if sample is None else sample
        assert images is not None
        accelerator = self.tracker.accelerator
        owner = Owner(accelerator.report, accelerator.make_room)
        return code_images(accelerator.graphs_for(network.device), network, images, owner).contiguous()


class RescaledCoderForward(CoderForward):
    def run_stock(self, sample: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The pipeline no longer upcasts this VAE, so that falls to us."""
        if sample.dtype != torch.float16:
            return self.stock_forward(sample, *args, **kwargs)
        with in_float32(self.tracker.module):
            return self.stock_forward(sample.float(), *args, **kwargs).half()


class ViTForward(FusedForward):
    def run(
        self,
        pixel_values: Tensor,
        interpolate_pos_encoding: bool = False,
        kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        model, embeddings = self.tracker.module, self.tracker.module.embeddings
        options = {
            name: getattr(model.config, name) for name in ("output_attentions", "output_hidden_states")
        }
        options |= {name: value for name, value in (kwargs or {}).items() if value is not None}
        as_output = options.pop("return_dict", model.config.return_dict)
        network = self._network(None, others | {name: on for name, on in options.items() if on is not False})
        require(not model.training, "it is in training mode")
        channels, height, width = pixel_values.shape[1:]
        known_size = interpolate_pos_encoding or (height, width) == tuple(embeddings.image_size)
        require(known_size and channels == model.config.num_channels, "an image of another shape")

        positions = embeddings.position_embeddings
        if interpolate_pos_encoding:
            tokens = 1 + torch.Size(network.patches.windows(height, width)).numel()
            positions = embeddings.interpolate_pos_encoding(
                positions[:, :1].expand(1, tokens, -1), height, width
            )
        x = self._run(network, pixels=channels_last(pixel_values.to(positions.dtype)), positions=positions)
        output = BaseModelOutputWithPooling(
            last_hidden_state=x, pooler_output=model.pooler and model.pooler(x)
        )
        return output if as_output else output.to_tuple()
