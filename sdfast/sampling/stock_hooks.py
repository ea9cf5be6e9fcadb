"""What diffusers' ControlNet pipelines lack, added for one call. A request that needs none gets no hook."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from sdfast.backends.layout import repeat_batch
from sdfast.sampling.guidance import guide_and_rescale
from sdfast.sampling.noise import Variation, seeded_generator, vary
from sdfast.sampling.spec import Batch, ImageSpec


def switching_text(network: Any, current: Callable[[], Batch]) -> RemovableHandle:
    """A UNet or a ControlNet reads the text that is current."""

    def replace_text(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # In guess mode a ControlNet gets only the conditional half, which is the last.
        text, rows = current().text, slice(-len(options["encoder_hidden_states"]), None)
        changes: dict[str, Any] = {"encoder_hidden_states": text.tokens[rows]}
        if text.pooled is not None:
            changes["added_cond_kwargs"] = options["added_cond_kwargs"] | {"text_embeds": text.pooled[rows]}
        return arguments, options | changes

    return network.register_forward_pre_hook(replace_text, with_kwargs=True)


def reading_holes(unet: Any, holes: Tensor) -> RemovableHandle:
    """So that an inpainting UNet serves in any pipeline, not only those for inpainting."""

    def append(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        latents, *rest = arguments
        return torch.cat([latents, repeat_batch(holes, len(latents))], dim=1), *rest

    return unet.register_forward_pre_hook(append)


def rescaling_guidance(unet: Any, spec: ImageSpec) -> RemovableHandle:
    """Both halves become the result, which the pipeline's own guidance then leaves as it is."""

    def rescale(_: Any, arguments: Any, outputs: tuple[Tensor]) -> tuple[Tensor]:
        return (torch.cat([guide_and_rescale(outputs[0], spec.guidance, spec.guidance_rescale)] * 2),)

    return unet.register_forward_hook(rescale)


@contextmanager
def varying_noise(
    pipe: Any, generators: Sequence[torch.Generator], variations: Sequence[Variation]
) -> Iterator[None]:
    """Varies what each generator draws before the first step. Not every pipeline takes that noise."""
    pipe.prepare_latents = partial(_Varying(generators, variations).run, pipe.prepare_latents)
    try:
        yield
    finally:
        del pipe.prepare_latents


class _Varying(TorchFunctionMode):
    def __init__(self, generators: Sequence[torch.Generator], variations: Sequence[Variation]) -> None:
        super().__init__()
        self._variations = {
            id(generator): (seeded_generator(seed), strength)
            for generator, (seed, strength) in zip(generators, variations, strict=True)
        }

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self:
            return function(*arguments, **options)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.randn:
            return result
        generator, strength = self._variations[id(kwargs["generator"])]
        return vary(result, torch.randn(result.shape, generator=generator, dtype=result.dtype), strength)
