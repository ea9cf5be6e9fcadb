"""The same job on diffusers' own loop: the reference, and side A of every comparison."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sdfast.sampling.shot import Progress, Shot


def denoise_stock(
    pipe: Any,
    shots: Sequence[Shot],
    text: Tensor,
    scheduler: Any,
    steps: int,
    eta: float,
    progress: Progress | None,
) -> Tensor:
    """The shots differ only in their seeds. With guidance, `text` has all negative prompts first."""

    def report(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if progress is not None:
            progress(step + 1, steps)
        return tensors

    first, count = shots[0], len(shots)
    original, pipe.scheduler = pipe.scheduler, scheduler
    try:
        return pipe(
            prompt_embeds=text[-count:],
            negative_prompt_embeds=text[:count],
            image=first.control,
            num_inference_steps=steps,
            eta=eta,
            guidance_scale=first.guidance,
            generator=[shot.generator() for shot in shots],
            controlnet_conditioning_scale=float(first.strength),
            guess_mode=first.guess_mode,
            control_guidance_start=first.control_start,
            control_guidance_end=first.control_end,
            callback_on_step_end=report,
            output_type="latent",
        ).images
    finally:
        pipe.scheduler = original
