"""Trains `mini` from nothing: `python -m tools.mini.train OUT_FOLDER`."""

import multiprocessing
import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from tools.mini.autoencoder import train_vae
from tools.mini.denoiser import train_denoiser
from tools.mini.loop import Budget
from tools.mini.networks import make_denoiser, make_pipeline, make_text_encoder, make_vae
from tools.mini.pictures import random_examples
from tools.mini.prompts import make_tokenizer
from tools.mini.subjects import random_subjects
from tools.mini.text import train_text_encoder

_VAE_SHARE = 0.3  # of the time left once the pictures are painted
_TEXT_MARGIN = 25  # seconds: its process must first start, and should never be the last to finish


def train(
    folder: Annotated[Path, typer.Argument(help="Where to save the model.")],
    seconds: Annotated[
        float, typer.Option(min=1, help="Time for all but imports and one graph capture.")
    ] = 165,
    steps: Annotated[
        tuple[int, int, int] | None,
        typer.Option(
            min=1, help="Steps for the text encoder, the VAE and the denoiser, in place of --seconds."
        ),
    ] = None,
    pictures: Annotated[
        int, typer.Option(min=1, help="Pictures to paint and learn from, 0.3 MB each.")
    ] = 24576,
    batch: Annotated[
        int, typer.Option(min=1, help="The denoiser's batch; the VAE's are in proportion.")
    ] = 64,
    seed: int = 0,
    graphs: Annotated[bool, typer.Option(help="Replay each step as a CUDA graph.")] = True,
    threads: Annotated[int, typer.Option(min=1, help="CPU threads for the text encoder.")] = 3,
) -> None:
    """Train the model and save it as a diffusers folder.

    The seed fixes the pictures, the first weights and the batches. With --seconds, the step counts and
    learning rates follow the clock, so no two runs agree; with --steps, they agree up to rounding, which
    training amplifies on a GPU.
    """
    start = time.perf_counter()
    folder.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    graphs = graphs and device.type == "cuda"
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for each shape, which so short a run would feel
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    text_steps, vae_steps, denoiser_steps = steps or (None, None, None)

    def left() -> float:
        return max(1.0, seconds - (time.perf_counter() - start))

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        text_budget = Budget(max(1.0, seconds - _TEXT_MARGIN), text_steps)
        text_weights = pool.apply_async(train_text_encoder, (text_budget, seed, threads))

        subjects = random_subjects(pictures, device)
        painted, strokes = _paint(subjects, 4 * batch)
        print(f"{pictures} pictures on {device}: {time.perf_counter() - start:.1f} s", flush=True)

        vae = make_vae().to(device)
        latents = train_vae(vae, painted, batch, Budget(_VAE_SHARE * left(), vae_steps), graphs)
        del painted
        unet, controlnet = (network.to(device) for network in make_denoiser())
        train_denoiser(
            unet, controlnet, latents, strokes, subjects, batch, Budget(left(), denoiser_steps), graphs
        )

        tokenizer = make_tokenizer()
        text_encoder = make_text_encoder(len(tokenizer))
        text_encoder.load_state_dict({name: torch.from_numpy(w) for name, w in text_weights.get().items()})

    networks = {"vae": vae, "unet": unet, "controlnet": controlnet, "text_encoder": text_encoder}
    halved = {name: network.cpu().half() for name, network in networks.items()}
    make_pipeline(**halved, tokenizer=tokenizer).save_pretrained(folder)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"saved {size:,} bytes in {folder}: {time.perf_counter() - start:.1f} s")


def _paint(subjects: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Pictures and their strokes. Painting one costs as much as learning from it, so they are kept."""
    examples = [random_examples(part) for part in subjects.split(batch)]
    return torch.cat([part.pictures for part in examples]), torch.cat([part.strokes for part in examples])


if __name__ == "__main__":
    typer.run(train)
