"""Trains the UNet and the ControlNet together."""

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from torch import Tensor, nn

from tools.mini.loop import Budget, fit, working_dtype
from tools.mini.networks import make_scheduler
from tools.mini.optimizer import Optimizer
from tools.mini.subjects import TOKENS, embed, leave_unsaid


def train_denoiser(
    unet: UNet2DConditionModel,
    controlnet: ControlNetModel,
    latents: Tensor,
    strokes: Tensor,
    subjects: Tensor,
    batch: int,
    budget: Budget,
    graph: bool,
) -> None:
    device, dtype = latents.device, working_dtype(latents.device)
    signal_power = make_scheduler().alphas_cumprod.to(device)

    def dice() -> Tensor:
        return torch.rand(batch, 1, 1, 1, device=device)

    def loss() -> Tensor:
        chosen = torch.randint(len(latents), (batch,), device=device)
        clean, text = latents[chosen], _text(subjects[chosen]).to(dtype)
        scribble = strokes[chosen][..., None] & (dice() > 0.01)
        control = scribble.expand(-1, -1, -1, 3).to(dtype).contiguous().permute(0, 3, 1, 2)

        # The scribble and the prompt matter most where the noise is strong, so those steps come up more.
        time = ((1.04 * dice() ** 0.85).clamp(max=1) * (len(signal_power) - 1)).long()
        signal, rest = signal_power[time].sqrt(), (1 - signal_power[time]).sqrt()
        # A tint in the noise teaches the model to undo the excess of colour that guidance leaves.
        noise = torch.randn_like(clean) + 0.1 * torch.randn_like(clean[:, :, :1, :1])
        noisy = (signal * clean + rest * noise).to(dtype, memory_format=torch.channels_last)

        # At strength 0 the UNet is on its own, and must still draw a clean picture.
        strength = ((0.4 + 1.6 * dice()).masked_fill(dice() > 0.15, 1) * (dice() > 0.12)).to(dtype)
        down, middle = controlnet(noisy, time.flatten(), text, control, return_dict=False)
        velocity = unet(
            noisy,
            time.flatten(),
            text,
            down_block_additional_residuals=[strength * residual for residual in down],
            mid_block_additional_residual=strength * middle,
        ).sample
        # The root keeps pictures that cannot be known, with no scribble or prompt, from drowning the rest.
        error = (velocity.float() - (signal * noise - rest * clean)).square().mean(dim=(1, 2, 3))
        return (error + 1e-3).sqrt().mean()

    optimizer = Optimizer(nn.ModuleList([unet, controlnet]), dtype)
    fit("denoiser", optimizer, loss, budget, graph=graph)
    optimizer.finish()


def _text(subjects: Tensor) -> Tensor:
    """What the text encoder makes of prompts of any length, with errors like its own."""
    count, device = len(subjects), subjects.device
    ends = 1 + (torch.rand(count, device=device) ** 2 * (TOKENS - 1)).long().clamp(max=TOKENS - 2)
    text = embed(leave_unsaid(subjects), ends) * (0.8 + 0.3 * torch.rand(count, 1, 1, device=device))
    errors = torch.randn_like(text) + torch.randn_like(text[:, :1])
    return text + 0.1 * torch.rand(count, 1, 1, device=device) * errors
