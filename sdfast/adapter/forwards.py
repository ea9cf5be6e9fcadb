"""Stand-ins for the `forward` of diffusers' networks: the same arguments and results, on fused layers."""

import inspect
from functools import cache
from typing import Any

import torch
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from sdfast import memory
from sdfast.adapter.tracker import Tracker
from sdfast.backends.layout import channels_first, channels_last
from sdfast.models.upcast import in_float32
from sdfast.networks.coding import IN_STRIPS, code_images
from sdfast.readers.support import Unsupported, require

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
        _, *given = _signature(type(tracker.module).forward).bind(None, *args, **kwargs).arguments.items()
        try:
            require(not torch.is_grad_enabled(), "gradients are enabled")
            require(not (given[0][1].is_cuda and torch.is_autocast_enabled()), "autocast is on")
            tracker.stock_reason = None
            return tracker.accelerator.guarded(
                lambda: self.run(**{name: x for name, x in given if x is not None})
            )
        except Unsupported as reason:
            tracker.stock_reason = str(reason)
            tracker.accelerator.log(f"{type(tracker.module).__name__} runs on stock code: {reason}")
        return self.run_stock(*args, **kwargs)

    def run_stock(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock_forward(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _network(
        self, others: dict[str, Any], options: dict[str, Any] | None = None, working: int = 0
    ) -> Any:
        """`others` are arguments that we do not know, and `options` the call's `cross_attention_kwargs`."""
        unknown = [name for name in (*(options or ()), *others) if name != "scale"]
        require(not unknown, f"the call passes {', '.join(unknown)}")
        return self.tracker.network((options or {}).get("scale", 1.0), working)

    def _run(self, network: Any, **inputs: Any) -> Any:
        return self.tracker.accelerator.graphs(network.device).run(network.forward, **inputs)


def step_bytes(tracker: Tracker, latents: int) -> int:
    """The working memory of a step on so many latent pixels."""
    return memory.step_bytes(
        latents, tracker.module.config.block_out_channels[0], tracker.module.conv_in.weight.dtype
    )


def _time(
    network: Any, timestep: Tensor | float, added: dict[str, Any] | None, condition: Tensor | None = None
) -> Tensor:
    require(
        not network.add_embedding or (added or {}).keys() >= {"text_embeds", "time_ids"},
        "no pooled text and sizes",
    )
    return network.embed_time(torch.as_tensor(timestep, device=network.device).flatten(), added, condition)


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
        network = self._network(
            others, cross_attention_kwargs, step_bytes(self.tracker, sample[:, 0].numel())
        )
        output = self._run(
            network,
            latents=channels_last(sample),
            time=_time(network, timestep, added_cond_kwargs, timestep_cond),
            text=encoder_hidden_states.contiguous(),
            residuals=[channels_last(residual) for residual in residuals],
            image_prompt=self._image_prompt(network, added_cond_kwargs or {}),
        )
        output = channels_first(output).contiguous()
        return UNet2DConditionOutput(sample=output) if return_dict else (output,)

    def _image_prompt(self, network: Any, added: dict[str, Any]) -> Tensor | None:
        """From an IP-Adapter that is in the UNet."""
        unet = self.tracker.module
        projection: Any = self.tracker.snapshot and self.tracker.snapshot.image_prompt
        if unet.encoder_hid_proj is None:
            return None
        require("image_embeds" in added, "an IP-Adapter with no image")
        require(projection, "an IP-Adapter beside layers that stay stock")
        scales = [unet.get_submodule(each.name).processor.scale[0] for each in network.cross_attentions]
        require(
            all(isinstance(scale, int | float) for scale in scales), "an IP-Adapter's scale for each image"
        )
        (tokens,) = unet.encoder_hid_proj(added["image_embeds"])
        strengths = torch.tensor(scales, dtype=torch.float32)[:, None].to(network.device)
        return self.tracker.accelerator.graphs(network.device).run(
            projection.forward, tokens=tokens.flatten(1, 2), scales=strengths
        )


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
        network = self._network(
            others, cross_attention_kwargs, step_bytes(self.tracker, sample[:, 0].numel())
        )
        require(isinstance(conditioning_scale, int | float), "a tensor as the conditioning scale")
        scales = network.fade(guess_mode) * conditioning_scale
        outputs = self._run(
            network,
            latents=channels_last(sample),
            time=_time(network, timestep, added_cond_kwargs),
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
        coder, images, accelerator = (
            self._network(others),
            x if sample is None else sample,
            self.tracker.accelerator,
        )
        assert images is not None
        graphs, pixels = accelerator.graphs(coder.device), images[0, 0].numel() * coder.scale**2
        coding = memory.vae_bytes(pixels, coder.widest, coder.dtype, coder.ops.name.startswith("cuda"))
        mode = accelerator.vae_modes.get(
            coding, coder.device, lambda: memory.vae_mode(coding, memory.measure(coder.device, graphs.pool))
        )
        accelerator.log(*[IN_STRIPS] * (mode == "strips"))
        return code_images(graphs, coder, images, mode).contiguous()

    def run_stock(self, *args: Any, **kwargs: Any) -> Tensor:
        """The pipeline no longer upcasts a VAE that overflows, so that falls to us."""
        sample = args[0] if args else kwargs.get("sample")
        if not (self.tracker.overflows and sample is not None and sample.dtype == torch.float16):
            return self.stock_forward(*args, **kwargs)
        kwargs.pop("sample", None)
        with in_float32(self.tracker.module):
            return self.stock_forward(sample.float(), *args[1:], **kwargs).half()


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
        network = self._network(others | {name: on for name, on in options.items() if on is not False})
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
