"""The same job on diffusers' own loop: the reference, and side A of every comparison."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sdfast.sampling.noise import seeded_generator
from sdfast.sampling.spec import ImageSpec, Progress


def denoise_stock(
    pipe: Any,
    specs: Sequence[ImageSpec],
    text: Tensor,
    scheduler: Any,
    steps: int,
    eta: float,
    progress: Progress | None,
) -> Tensor:
    """The specs differ only in their seeds. With guidance, `text` has all negative prompts first."""

    def report(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if progress is not None:
            progress(step + 1, steps)
        return tensors

    first, count = specs[0], len(specs)
    original, pipe.scheduler = pipe.scheduler, scheduler
    try:
        return pipe(
            prompt_embeds=text[-count:],
            negative_prompt_embeds=text[:count],
            image=first.control,
            num_inference_steps=steps,
            eta=eta,
            guidance_scale=first.guidance,
            generator=[seeded_generator(spec.seed) for spec in specs],
            controlnet_conditioning_scale=float(first.strength),
            guess_mode=first.guess_mode,
            control_guidance_start=first.control_start,
            control_guidance_end=first.control_end,
            callback_on_step_end=report,
            output_type="latent",
        ).images
    finally:
        pipe.scheduler = original
