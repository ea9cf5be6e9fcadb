"""`python -m tools.quality COMMAND`: fast precision against exact. Without the kernels it is emulated."""

import statistics
from pathlib import Path
from typing import Annotated, get_args

import numpy as np
import torch
import typer
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from transformers import ViTForImageClassification
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from sdfast import Engine, Request, accelerate
from sdfast.backends import create_backend
from sdfast.backends.layout import channels_first, channels_last
from sdfast.bench.check import step_errors
from sdfast.bench.compare import distance
from sdfast.bench.jobs import fresh_requests
from sdfast.models.devices.choice import choose_device, choose_dtype
from sdfast.networks.packing import Packer
from sdfast.networks.vae import Decoder
from sdfast.precision import Precision
from sdfast.readers.pipeline import read
from sdfast.sampling.decode import to_images
from tools.mini.trials import make_trial
from tools.quality.measures import plant_outliers, ssim

DEVICE = choose_device(None)
DTYPE = choose_dtype(None, DEVICE)

app = typer.Typer(add_completion=False)
Photos = Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)]


@app.command()
def pictures(model: str = "mini", count: int = 50) -> None:
    """Whole pictures, of outlines that mini never saw."""
    engine = Engine.load(model)
    trials = map(make_trial, range(count))
    requests = [Request(scribble=each.scribble, prompt=each.prompt, seed=n) for n, each in enumerate(trials)]
    exact, fast = (
        [engine.generate(request.replace(precision=precision)).images[0] for request in requests]
        for precision in ("exact", "fast")
    )
    _compare(fast, exact)


@app.command()
def step(model: str = "sd15-random", size: int = 512, outliers: bool = False) -> None:
    """One guided step against float32."""
    engine = Engine.load(model)
    for network in (engine.model.pipe.unet, engine.model.pipe.controlnet) if outliers else ():
        plant_outliers(network)
    (request,) = fresh_requests(1, {"size": size, "precision": "fast"}, engine.model.defaults)
    print(f"relative error {step_errors(engine, request).ours:.1e}, at guidance {request.guidance:g}")


@app.command()
@torch.no_grad()
def vae(photos: Photos, size: int = 256) -> None:
    """What a trained decoder would lose if it were rounded too."""
    model = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", dtype=DTYPE).to(DEVICE)
    originals = [ImageOps.fit(Image.open(path).convert("RGB"), (size, size)) for path in photos]
    pixels = channels_first(torch.from_numpy(np.stack(originals) / 127.5 - 1)).to(DEVICE, DTYPE)
    latents = [model.post_quant_conv(model.encode(x).latent_dist.mode()) for x in pixels.split(1)]
    ops, reading = create_backend(None, DEVICE, DTYPE), read(model.decoder)
    exact, fast = (
        [to_images(channels_first(decoder.forward(ops, channels_last(x))))[0] for x in latents]
        for decoder in (
            Decoder(reading.config, Packer(reading.weights(model.device), ops, each))
            for each in get_args(Precision)
        )
    )
    _compare(fast, exact)


@app.command()
@torch.no_grad()
def vit(photos: Photos) -> None:
    """A trained classifier."""
    name = "google/vit-base-patch16-224"
    model = ViTForImageClassification.from_pretrained(name, dtype=DTYPE).to(DEVICE)  # type: ignore[arg-type]
    images = [Image.open(path).convert("RGB") for path in photos]
    pixels = ViTImageProcessorPil.from_pretrained(name)(images, return_tensors="pt").pixel_values
    stock = model(pixels := pixels.to(DEVICE, DTYPE)).logits.float()
    fast = accelerate(model, precision="fast")(pixels).logits.float()
    print(f"the top class is stock's for {(fast.argmax(1) == stock.argmax(1)).sum()} of {len(photos)} photos")
    print(f"relative error of the logits {(fast - stock).norm() / stock.norm():.1e}")


def _compare(fast: list[Image.Image], exact: list[Image.Image]) -> None:
    indices = list(map(ssim, fast, exact))
    print(f"SSIM: median {statistics.median(indices):.3f}, lowest {min(indices):.3f}")
    print("largest difference {}, PSNR {:.1f} dB".format(*distance(fast, exact)))


if __name__ == "__main__":
    app()
