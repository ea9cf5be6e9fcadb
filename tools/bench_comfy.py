"""Times ComfyUI alone and with sdfast's nodes, in one process, on random weights. Text encoders are left out.

    python -m tools.bench_comfy path/to/ComfyUI [--jobs headline,sdxl] [--parts ...] [ComfyUI's own flags]

ComfyUI's flags, such as --disable-cuda-malloc or --cpu, mean what they mean to its server.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any


def _start_comfyui() -> argparse.Namespace:
    """As its main.py does, and before torch is imported: that settles the allocator."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("comfyui", help="the checkout")
    parser.add_argument("--jobs", default="headline,sdxl")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--parts",
        default="steady,patches,first,variants,switches,error",
        help="some of %(default)s, and compile: ComfyUI's TorchCompileModel node, which takes minutes",
    )
    parser.add_argument("--paging", action="store_true", help="with the dynamic VRAM of 2026")
    parser.add_argument("--small", action="store_true", help="tiny models and pictures, to try this tool")
    parser.add_argument("--json", type=Path)
    options, sys.argv[1:] = parser.parse_known_args()
    sys.path.insert(0, options.comfyui)
    import_module("comfy.options").enable_args_parsing()
    import_module("cuda_malloc")
    if options.paging:
        import_module("comfy_aimdo.control").init()
        import_module("comfy.model_management")
        assert import_module("comfy_aimdo.control").init_devices([0]), "dynamic VRAM does not work here"
        patchers = import_module("comfy.model_patcher")
        patchers.CoreModelPatcher = patchers.ModelPatcherDynamic
        import_module("comfy.memory_management").aimdo_enabled = True
    return options


OPTIONS = _start_comfyui()

# ruff: noqa: E402
import comfy.controlnet
import comfy.sample
import comfy.sd
import comfyui_version
import torch
from comfy import model_management
from torch import Tensor

from sdfast.comfyui.card import card_of
from sdfast.comfyui.nodes import SdfastControlNet, SdfastModel, SdfastVAE
from sdfast.comfyui.packed import Packed
from tools import comfy_models

DEVICE = model_management.get_torch_device()
REPORT: dict[str, Any] = {}
_STARTED = time.perf_counter()


@dataclass(frozen=True)
class Job:
    family: str
    size: int
    steps: int
    guidance: float
    sampler: str


@dataclass(frozen=True)
class Models:
    unet: Any
    control: Any
    vae: Any


JOBS = {"headline": Job("sd15", 512, 20, 9, "ddim"), "sdxl": Job("sdxl", 1024, 30, 5, "euler")}


def with_nodes(models: Models, precision: str = "exact") -> Models:
    return Models(
        *SdfastModel().accelerate(models.unet, precision),
        *SdfastControlNet().accelerate(models.control, precision),
        *SdfastVAE().accelerate(models.vae),
    )


def with_torch_compile(models: Models) -> Models:
    node = import_module("comfy_extras.nodes_torch_compile").TorchCompileModel
    return replace(models, unet=node.execute(models.unet, "inductor").args[0])


SIDES: dict[str, Callable[[Models], Models]] = {"ComfyUI": lambda models: models, "sdfast": with_nodes}


def load(job: Job, seed: int, control: Any = None) -> tuple[Models, dict[str, Tensor]]:
    """And a LoRA. The weights end in host memory, where ComfyUI's loaders leave those of a file."""
    sizes, generator = comfy_models.SIZES[job.family], torch.Generator(DEVICE).manual_seed(seed)

    def placed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """With dynamic VRAM, the loaders keep the tensors that they are given."""
        return {name: each.cpu() for name, each in weights.items()} if OPTIONS.paging else weights

    weights = comfy_models.unet(sizes, generator)
    lora = comfy_models.lora(weights, generator)
    unet = comfy.sd.load_diffusion_model_state_dict(placed(weights))
    control = control or comfy.controlnet.load_controlnet_state_dict(
        placed(comfy_models.controlnet(sizes, generator))
    )
    return Models(unet, control, comfy.sd.VAE(placed(comfy_models.vae(generator)))), lora


def draw(models: Models, job: Job, seed: int = 0) -> tuple[float, Tensor]:
    """Milliseconds for sampling and decoding, and the picture. Each seed has its own prompts and scribble."""
    generator = torch.Generator().manual_seed(seed)
    width = comfy_models.SIZES[job.family]["context_dim"]
    hint = (torch.rand(1, 3, job.size, job.size, generator=generator) > 0.9).float()
    control = models.control.copy().set_cond_hint(hint)
    positive, negative = (
        [[text, {"pooled_output": text[:, 0, :1280], "control": control, "control_apply_to_uncond": False}]]
        for text in torch.randn(2, 1, 77, width, generator=generator)
    )
    empty = torch.zeros(1, 4, job.size // 8, job.size // 8)
    settings = job.steps, job.guidance, job.sampler, "normal", positive, negative, empty
    start = time.perf_counter()
    noise = comfy.sample.prepare_noise(empty, seed)
    picture = models.vae.decode(
        comfy.sample.sample(models.unet, noise, *settings, disable_pbar=True, seed=seed)
    )
    return (time.perf_counter() - start) * 1000, picture.cpu()


def steady(models: Models, job: Job, rounds: int) -> float:
    draw(models, job, rounds)  # the job itself, since TorchCompileModel compiles again for other steps
    return statistics.median(draw(models, job, seed)[0] for seed in range(rounds))


def note(name: str, value: Any) -> None:
    """At once, so that a later failure loses nothing."""
    REPORT[name] = round(value, 1) if isinstance(value, float) else value
    print(f"[{time.perf_counter() - _STARTED:4.0f} s] {name}: {REPORT[name]}", flush=True)
    if OPTIONS.json:
        OPTIONS.json.write_text(json.dumps(REPORT, indent=1))


def psnr(picture: Tensor, reference: Tensor) -> float:
    return -10 * math.log10(max((picture - reference).square().mean().item(), 1e-20))


def packed_bytes() -> list[int]:
    """What the memory manager believes that each of our networks holds."""
    ours = [each for each in model_management.loaded_models() if isinstance(each, Packed)]
    return [each.loaded_size() for each in ours if each.loaded_size()]


def used_megabytes() -> dict[str, int]:
    if DEVICE.type != "cuda":
        return {}
    model_management.soft_empty_cache()
    free, total = torch.cuda.mem_get_info(DEVICE)
    return {"tensors": torch.cuda.memory_allocated(DEVICE) >> 20, "driver": (total - free) >> 20}


def compile_kernels(models: Models, job: Job) -> None:
    draw(with_nodes(models), replace(job, steps=2))
    assert len(packed_bytes()) == 3, "not all three networks are on the kernels"
    for dtype in {models.unet.model_dtype(), models.vae.vae_dtype}:
        card_of(DEVICE).backend(dtype).settle()


def time_first_runs(name: str, job: Job, warm: Models) -> Models:
    """Returns the new checkpoint. Its ControlNet has to be loaded again too."""
    models, lora = load(job, 1, warm.control)
    adapted = replace(models, unet=comfy.sd.load_lora_for_models(models.unet, None, lora, 0.5, 0)[0])
    model_management.unload_all_models()
    for side, wrap in SIDES.items():
        note(f"{name}, {side}, first run of a checkpoint, ms", draw(wrap(models), job)[0])
        note(
            f"{name}, {side}, first run of a size, ms",
            draw(wrap(models), replace(job, size=job.size - 64))[0],
        )
        note(f"{name}, {side}, first run of a LoRA, ms", draw(wrap(adapted), job)[0])
    return models


def with_patches(models: Models) -> Models:
    """Every cross-attention also attends to four more tokens, as with an IP-Adapter."""

    def attend(query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
        attention = import_module("comfy.ldm.modules.attention").optimized_attention
        return attention(query, key, value, extra["n_heads"]) + attention(
            query, key[:, :4], value[:, :4], extra["n_heads"]
        )

    patched = models.unet.clone()
    for block in [("middle", 0), *((side, n) for side in ("input", "output") for n in range(12))]:
        patched.set_model_attn2_replace(attend, *block)
    return replace(models, unet=patched)


def compare(name: str, ours: Models, stock: Models, job: Job) -> None:
    """One run of each side, after a short one."""
    for models in (stock, ours):
        draw(models, replace(job, steps=2))
    card_of(DEVICE).backend(ours.unet.model_dtype()).settle()
    (ours_ms, picture), (stock_ms, reference) = draw(ours, job, 1), draw(stock, job, 1)
    figures = {"sdfast ms": ours_ms, "ComfyUI ms": stock_ms, "dB apart": psnr(picture, reference)}
    note(name, {label: round(value, 1) for label, value in figures.items()})


def time_variants(name: str, job: Job, models: Models) -> None:
    fast = with_nodes(models)
    compare(f"{name}, dpmpp_2m", fast, models, replace(job, sampler="dpmpp_2m"))
    compare(f"{name}, the model node alone", replace(models, unet=fast.unet), models, job)
    compare(f"{name}, the ControlNet node alone", replace(models, control=fast.control), models, job)
    compare(f"{name}, fast precision", with_nodes(models, "fast"), models, job)


def switch_models(job: Job, checkpoints: list[Models]) -> None:
    model_management.unload_all_models()
    note("before the switches, MB", used_megabytes())
    for switch in range(10):
        draw(with_nodes(checkpoints[switch % len(checkpoints)]), replace(job, steps=2))
        if switch == 0:
            note("loaded, MB", used_megabytes() | {"told to ComfyUI": sum(packed_bytes()) >> 20})
        model_management.unload_all_models()
        if switch in (0, 9):
            note(f"unloaded after switch {switch + 1}, MB", used_megabytes())


def measure_error(name: str, job: Job, models: Models) -> None:
    """This comes last, because it leaves the models in float32."""
    pictures = {side: draw(wrap(models), job)[1] for side, wrap in reversed(SIDES.items())}
    for network in (models.unet.model.diffusion_model, models.control.control_model):
        network.float().dtype = torch.float32
    models.vae.first_stage_model.float()
    models.vae.vae_dtype = torch.float32
    torch.backends.cudnn.allow_tf32 = False
    reference = draw(models, job)[1]
    for side, picture in pictures.items():
        note(f"{name}, {side}, {job.steps} steps against float32, dB", psnr(picture, reference))


def run_job(name: str, job: Job) -> None:
    models, large = load(job, 0)[0], "sdxl" in job.family
    rounds = max(OPTIONS.rounds // 2, 1) if large else OPTIONS.rounds
    compile_kernels(models, job)
    parts, checkpoints = OPTIONS.parts.split(","), [models]
    sides = dict(SIDES) if "steady" in parts else {}
    if "compile" in parts:
        compiled = with_torch_compile(models)
        note(f"{name}, TorchCompileModel, first run, ms", draw(compiled, job)[0])
        sides["TorchCompileModel"] = lambda _: compiled
    for side, wrap in reversed(sides.items()):
        note(f"{name}, {side}, ms", steady(wrap(models), job, rounds))
    if "patches" in parts:
        compare(f"{name}, patched cross-attention", with_nodes(patched := with_patches(models)), patched, job)
    if "first" in parts:
        checkpoints.append(time_first_runs(name, job, models))
    if "variants" in parts and not large:
        time_variants(name, job, models)
    if "switches" in parts and not large:
        switch_models(job, checkpoints)
    if "error" in parts and not OPTIONS.paging:  # paged weights cannot be widened where they lie
        measure_error(name, replace(job, steps=min(job.steps, 4)) if large else job, models)


@torch.inference_mode()  # as ComfyUI runs its nodes
def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    note("ComfyUI", comfyui_version.__version__)
    note(
        "device",
        f"{torch.cuda.get_device_name(DEVICE)}, {torch.cuda.get_allocator_backend()}" if on_gpu else "CPU",
    )
    for name in OPTIONS.jobs.split(","):
        job = JOBS[name]
        run_job(name, replace(job, family=f"small-{job.family}", size=128, steps=2) if OPTIONS.small else job)


if __name__ == "__main__":
    main()
