"""Trains the VAE, and encodes pictures with it."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor

from tools.mini.fields import SIZE
from tools.mini.loop import Budget, fit, working_dtype
from tools.mini.optimizer import Optimizer

_CROP = 96
_ON_CROPS = 0.55  # of the budget
_LATENT_NOISE = 0.3  # at most; the decoder learns to keep edges crisp on a denoiser's imperfect latents
_LOG_VARIANCE = -8.0


def train_vae(vae: AutoencoderKL, pictures: Tensor, batch: int, budget: Budget, graph: bool) -> Tensor:
    """Trains in place, and returns the pictures' latents, scaled to unit variance.

    Crops give many cheap steps. Whole pictures follow, since group norms see other statistics there.
    """
    optimizer = Optimizer(vae, working_dtype(pictures.device))

    def train(side: int, count: int, share: float, peak: float, floor: float) -> None:
        def loss() -> Tensor:
            return _loss(vae, _pixels(_random_crops(pictures, count, side)))

        fit(f"vae {side}", optimizer, loss, budget.part(share), graph=graph, peak=peak, floor=floor)

    train(_CROP, max(2, batch * 3 // 4), _ON_CROPS, peak=1.0, floor=0.5)
    train(SIZE, max(1, batch // 5), 1 - _ON_CROPS, peak=0.5, floor=0.0)

    with torch.no_grad():
        latents = torch.cat([_encode(vae, _pixels(part))[0] for part in pictures.split(batch)])
        sample = _pixels(pictures[:batch])
        error = F.mse_loss(vae.decoder(latents[:batch].to(vae.dtype)).float(), sample)
    optimizer.finish()
    scale = 1 / latents.std().item()
    vae.register_to_config(scaling_factor=round(scale, 5))
    print(f"vae: {10 * (4 / error).log10():.1f} dB PSNR, scaling factor {scale:.3f}", flush=True)
    return latents * scale


def _random_crops(pictures: Tensor, count: int, side: int) -> Tensor:
    device = pictures.device
    chosen = torch.randint(len(pictures), (count, 1, 1), device=device)
    corners = torch.randint(SIZE - side + 1, (2, count, 1), device=device)
    rows, columns = corners + torch.arange(side, device=device)
    return pictures[chosen, rows[:, :, None], columns[:, None, :]]


def _pixels(pictures: Tensor) -> Tensor:
    return pictures.permute(0, 3, 1, 2) / 127.5 - 1


def _encode(vae: AutoencoderKL, pixels: Tensor) -> tuple[Tensor, ...]:
    """The latents' mean and log variance."""
    return vae.encoder(pixels.to(vae.dtype)).float().chunk(2, dim=1)


def _loss(vae: AutoencoderKL, pixels: Tensor) -> Tensor:
    mean, log_variance = _encode(vae, pixels)
    spread = _LATENT_NOISE * torch.rand(len(mean), 1, 1, 1, device=mean.device)
    error = vae.decoder((mean + spread * torch.randn_like(mean)).to(vae.dtype)).float() - pixels
    # Errors between neighbours count too: they are what the eye takes for blur or grain.
    edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    # Unit power against the added noise does the work of a KL term, with no weight to tune.
    prior = (mean.square().mean() + 1e-6).log().square() + 0.02 * (
        log_variance - _LOG_VARIANCE
    ).square().mean()
    return error.abs().mean() + 1.5 * edges + 0.02 * prior
