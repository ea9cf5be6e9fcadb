"""The table in docs/accelerate.md: each use of diffusers gives stock's result, and says what stayed stock."""

import copy

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from loops import on_diffusers_loop
from PIL import Image

import sdfast
from sdfast.models.random.weights import fill

PICTURE = Image.effect_mandelbrot((32, 48), (-2, -1.5, 1, 1.5), 20).convert("RGB")
MASK = Image.linear_gradient("L").resize(PICTURE.size)
SIZE = {"width": 32, "height": 48}


def seeded(network, like):
    fill([network], "cpu", like.dtype, like.device, seed=1)
    return network


def convert(kind, pipe, **parts):
    """A pipeline of another class on the same parts."""
    accepted = kind.__init__.__code__.co_varnames
    parts = {name: part for name, part in (pipe.components | parts).items() if name in accepted}
    pipe = kind(**parts, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def with_unet(kind, pipe, **changes):
    config = {name: value for name, value in pipe.unet.config.items() if not name.startswith("_")}
    return convert(kind, pipe, unet=seeded(diffusers.UNet2DConditionModel(**config | changes), pipe))


def several_controlnets(pipe):
    nets = diffusers.MultiControlNetModel([pipe.controlnet, seeded(copy.deepcopy(pipe.controlnet), pipe)])
    options = {"image": [PICTURE, MASK], "controlnet_conditioning_scale": [1.0, 0.5]}
    return convert(type(pipe), pipe, controlnet=nets), options


def ip_adapter(pipe):
    generator = torch.Generator().manual_seed(0)

    def new(*shape):
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(pipe.device, pipe.dtype)

    names = [name for name in pipe.unet.attn_processors if "attn2" in name]
    widths = [pipe.unet.get_submodule(name.removesuffix(".processor")).inner_dim for name in names]
    layers = {
        f"{2 * index + 1}.to_{part}_ip.weight": new(width, 32)
        for index, width in enumerate(widths)
        for part in "kv"
    }
    projection = {
        "proj.weight": new(128, 16),
        "proj.bias": new(128),
        "norm.weight": new(32) + 1,
        "norm.bias": new(32),
    }
    pipe.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
    pipe.set_ip_adapter_scale({"down": 0.4, "mid": 0.0, "up": 1.5})
    return pipe, {"image": PICTURE, "ip_adapter_image_embeds": [new(2, 1, 16)]}


def t2i_adapter(pipe):
    adapter = seeded(diffusers.T2IAdapter(channels=[32, 64, 64], num_res_blocks=1), pipe)
    return convert(diffusers.StableDiffusionAdapterPipeline, pipe, adapter=adapter), {
        "image": PICTURE.resize((32, 32))
    }


def tile(pipe):
    pipe.vae.enable_tiling()
    pipe.vae.tile_latent_min_size, pipe.vae.tile_sample_min_size = 4, 32


def saved_and_loaded(pipe, folder):
    pipe.save_pretrained(folder)
    return type(pipe).from_pretrained(folder, dtype=pipe.dtype).to(pipe.device)


def after(change):
    """A change in place, or one that returns another pipeline."""

    def use(pipe):
        changed = change(pipe)
        return changed if isinstance(changed, diffusers.DiffusionPipeline) else pipe, {"image": PICTURE}

    return use


def offload_by_layer(pipe):
    if pipe.device.type == "cuda":
        return pipe.enable_sequential_cpu_offload()
    # That call would name the device `cpu:0`, on which accelerate fails, with or without us.
    for part in (pipe.text_encoder, pipe.controlnet, pipe.unet, pipe.vae):
        accelerate.cpu_offload(part, torch.device("cpu"))


# A use, and the reason that it gives if anything stays on stock code.
USES = {
    "text-to-image": (lambda pipe: (convert(diffusers.StableDiffusionPipeline, pipe), SIZE), None),
    "img2img": (
        lambda pipe: (
            convert(diffusers.StableDiffusionImg2ImgPipeline, pipe),
            {"image": PICTURE, "strength": 1},
        ),
        None,
    ),
    "inpainting": (
        lambda pipe: (
            with_unet(diffusers.StableDiffusionInpaintPipeline, pipe, in_channels=9),
            {"image": PICTURE, "mask_image": MASK} | SIZE,
        ),
        None,
    ),
    "several-controlnets": (several_controlnets, None),
    "sd-2": (
        lambda pipe: (
            with_unet(
                diffusers.StableDiffusionPipeline,
                pipe,
                use_linear_projection=True,
                attention_head_dim=(2, 4, 4),
                upcast_attention=True,
            ),
            SIZE,
        ),
        None,
    ),
    "ip-adapter": (ip_adapter, None),
    "t2i-adapter": (t2i_adapter, "the call passes down_intrablock_additional_residuals"),
    "freeu": (after(lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)), "FreeU"),
    "pag": (
        lambda pipe: (convert(diffusers.StableDiffusionPAGPipeline, pipe), {"pag_scale": 3.0} | SIZE),
        "unknown attention processor PAGCFGIdentitySelfAttnProcessor2_0",
    ),
    "vae-tiling": (after(tile), None),
    "fused-qkv": (
        after(lambda pipe: pipe.unet.fuse_qkv_projections() or pipe.vae.fuse_qkv_projections()),
        None,
    ),
    "from-pipe": (after(lambda pipe: type(pipe).from_pipe(pipe, torch_dtype=pipe.dtype)), None),
    "deepcopy": (after(copy.deepcopy), None),
    "model-offloading": (after(lambda pipe: pipe.enable_model_cpu_offload(device=pipe.device)), "offloaded"),
    "sequential-offloading": (after(offload_by_layer), "offloaded"),
}

# These are ordinary calls, which `pipe(...)` runs on our loop.
ORDINARY = {
    "text-to-image",
    "several-controlnets",
    "sd-2",
    "vae-tiling",
    "fused-qkv",
    "from-pipe",
    "deepcopy",
}


def picture(pipe, **options):
    generator = torch.Generator().manual_seed(0)
    images = pipe(
        "a house", num_inference_steps=2, guidance_scale=2, generator=generator, output_type="np", **options
    )
    return images.images


@pytest.mark.parametrize("name", USES)
def test_a_use_set_up_after_accelerate_gives_stocks_result_and_says_what_stayed_stock(
    place, name, loops, caplog
):
    use, reason = USES[name]
    pipe = sdfast.accelerate(place.pipe())
    picture(pipe, image=PICTURE)  # so that its weights are packed
    pipe, options = use(pipe)
    if name in ("text-to-image", "several-controlnets", "inpainting", "sd-2"):
        sdfast.accelerate(pipe)  # the use brought a pipeline or a network of its own
    loops.clear()
    ours = [picture(pipe, **options)]
    assert ("ours" in loops) == (name in ORDINARY)
    if name in ORDINARY:
        ours.append(picture(on_diffusers_loop(pipe), **options))
    reports = [record.message for record in caplog.records if record.name == "sdfast"]
    assert all(reason in report for report in reports) and reports if reason else not reports

    stock, options = use(place.pipe())
    expected, tolerance = picture(stock, **options), 2e-4 if place.device == "cpu" else 0.03
    assert np.abs(np.array(ours) - expected).max() < tolerance < expected.std()
    assert np.abs(picture(sdfast.restore(pipe), **options) - expected).max() == 0


def test_an_accelerated_pipeline_saves_its_own_weights(place, tmp_path):
    pipe = sdfast.accelerate(place.pipe())
    picture(pipe, image=PICTURE)
    loaded = saved_and_loaded(pipe, tmp_path)
    for part in ("unet", "controlnet", "vae"):
        torch.testing.assert_close(
            *(getattr(each, part).state_dict() for each in (loaded, place.pipe())), atol=0, rtol=0
        )
