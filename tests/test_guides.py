"""A reference and more ControlNets, loaded from files in their real layouts, against diffusers."""

import diffusers
import pytest
import torch
from packing import packed
from PIL import Image
from safetensors.torch import save_file
from test_painting import BASE, IMAGE, MASK, distance, noise
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from sdfast import Engine, Request, SdfastError
from sdfast.models import Model
from sdfast.models.catalog import Recipe
from sdfast.models.parts.extras import Extras
from sdfast.models.random.weights import random_union

PLAIN = BASE.replace(image=None, steps=2, guidance=3)
REFERENCE = noise(9, 6).resize((90, 60), Image.Resampling.BICUBIC)


def with_random_adapter(pipe):
    return Engine(Model(pipe, extras=Extras(Recipe(image_encoder="random:tiny"))))


@pytest.fixture(scope="module")
def files(make_pipe, tiny_model, tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("guides"), make_pipe()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = CLIPVisionConfig(**sizes, projection_dim=16, image_size=28, patch_size=14)
        CLIPVisionModelWithProjection(config).save_pretrained(folder / "image_encoder")
        shapes = {"proj.weight": (128, 16), "proj.bias": (128,), "norm.weight": (32,), "norm.bias": (32,)}
        weights = {f"image_proj.{name}": torch.randn(shape) for name, shape in shapes.items()}
        for number, name in enumerate(pipe.unet.attn_processors):
            layer = pipe.unet.get_submodule(name.removesuffix(".processor"))
            for part in "kv" * layer.is_cross_attention:
                weights[f"ip_adapter.{number}.to_{part}_ip.weight"] = torch.randn(layer.inner_dim, 32) / 6
        save_file(weights, folder / "adapter.safetensors")
        save_file({"image_proj.latents": torch.zeros(1)}, folder / "plus.safetensors")
        save_file(dict(list(weights.items())[:-2]), folder / "short.safetensors")
        for weight in pipe.controlnet.parameters():
            weight.data *= 1 + torch.randn_like(weight) / 2
    pipe.controlnet.save_pretrained(folder / "depth")
    (folder / "models.toml").write_text(
        "".join(
            f"[models.{name}]\nbase = '{tiny_model}'\n"
            f"ip_adapter = '{name}.safetensors'\nimage_encoder = 'image_encoder'\n"
            for name in ("adapter", "plus", "short")
        )
    )
    return folder


@pytest.fixture(scope="module")
def engine(files):
    return Engine.load("adapter", config=files / "models.toml", device="cpu")


def from_diffusers(pipe, **options):
    return pipe(
        PLAIN.full_prompt,
        negative_prompt=PLAIN.negative_prompt,
        num_inference_steps=PLAIN.steps,
        guidance_scale=PLAIN.guidance,
        generator=torch.Generator().manual_seed(PLAIN.seed),
        **options,
    ).images


def test_a_reference_gives_the_picture_of_diffusers_and_changes_no_other(engine, files, make_pipe):
    before = [engine.generate(PLAIN, kernels).images for kernels in (True, False)]
    networks, request = packed(engine), PLAIN.replace(reference=REFERENCE)
    ours, stock = (engine.generate(request, kernels) for kernels in (True, False))
    pipe = make_pipe()
    pipe.load_ip_adapter(files, subfolder="", weight_name="adapter.safetensors")
    pipe.set_ip_adapter_scale(request.reference_strength)
    expected = from_diffusers(pipe, image=ours.control, ip_adapter_image=REFERENCE)
    assert distance(ours.images, stock.images) <= 1 and distance(ours.images, expected) <= 2
    assert distance(ours.images, before[0]) > 20
    assert distance(ours.images, engine.generate(request.replace(reference=IMAGE)).images) > 20
    assert [engine.generate(PLAIN, kernels).images for kernels in (True, False)] == before
    assert packed(engine) == networks


def test_references_of_any_strength_share_a_batch_and_its_graphs(place):
    engine = with_random_adapter(place.pipe())
    base = PLAIN.replace(reference=REFERENCE, steps=1)
    for _ in range(2):
        engine.run([engine.prepare(base), engine.prepare(base)])
    graphs = engine.card.graphs
    requests = [base.replace(reference_strength=1.5), base.replace(reference=IMAGE, reference_strength=0.2)]
    recordings, together = graphs.recordings, engine.run(list(map(engine.prepare, requests)))
    assert graphs.recordings == recordings
    for request, result in zip(requests, together, strict=True):
        limit = 1 if place.device == "cpu" else 8
        assert distance(result.images, engine.generate(request, kernels=False).images) <= limit


def test_another_controlnet_gives_the_picture_of_diffusers(engine, files, make_pipe):
    plain = engine.generate(PLAIN).images
    request = PLAIN.replace(controls={"model": files / "depth", "map": IMAGE, "strength": 0.7, "end": 0.5})
    ours, pipe = engine.generate(request), make_pipe()
    networks = [pipe.controlnet, diffusers.ControlNetModel.from_pretrained(files / "depth")]
    expected = from_diffusers(
        type(pipe).from_pipe(pipe, controlnet=networks),
        image=[ours.control, IMAGE],
        controlnet_conditioning_scale=[1.0, 0.7],
        control_guidance_end=[1.0, 0.5],
    )
    assert distance(ours.images, expected) <= 1 < 20 < distance(ours.images, plain)
    assert engine.generate(request, kernels=False).images == expected
    assert engine.generate(PLAIN).images == plain
    for others in ({"scribble": None}, {"image": IMAGE, "mask": MASK, "reference": REFERENCE, "count": 2}):
        sides = [engine.generate(request.replace(**others), kernels).images for kernels in (True, False)]
        assert distance(*sides) <= 1


def test_sdxl_takes_a_reference_and_a_second_map_for_its_union_controlnet(make_sdxl_pipe):
    parts = make_sdxl_pipe().components | {
        "controlnet": random_union("tiny-sdxl", "cpu", torch.float32, "cpu")
    }
    engine = with_random_adapter(diffusers.StableDiffusionXLControlNetUnionPipeline(**parts))
    depth = {"model": 0, "map": IMAGE, "strength": 0.5, "mode": "depth"}
    request = PLAIN.replace(reference=REFERENCE, controls=depth)
    for others in (
        {"guess_mode": True},
        {"image": IMAGE, "controls": None},
        {"image": IMAGE, "mask": MASK, "eta": 1, "denoise": 1},
    ):
        ours, stock = (engine.generate(request.replace(**others), kernels) for kernels in (True, False))
        assert distance(ours.images, stock.images) <= 1 and not ours.notices
    pose = engine.generate(request.replace(controls=depth | {"mode": "pose"}))
    assert distance(pose.images, engine.generate(request).images) > 3
    with pytest.raises(SdfastError, match="needs a mode from 0 to 7"):
        engine.prepare(request.replace(controls=depth | {"mode": None}))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mini", "mini cannot take a reference"),
        ("plus", "not a plain IP-Adapter"),
        ("short", "another model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_named(files, model, message):
    engine = Engine.load(model, config=files / "models.toml", device="cpu")
    engine.prepare(PLAIN.replace(reference=REFERENCE, reference_strength=0))
    with pytest.raises(SdfastError, match=message):
        engine.prepare(PLAIN.replace(reference=REFERENCE))


def test_controls_are_read_as_users_type_them():
    expected = [{"model": "a/b", "map": "x, y;z.png", "end": 0.5}, {"model": "c", "map": "d.png", "mode": 1}]
    for typed in (
        "model=a/b,map=x, y;z.png,end=.5; Model = c, map = d.png, mode = Depth;",
        ["model=a/b,map=x, y;z.png,end=0.5", "model=c,map=d.png,mode=1"],
        str(expected).replace("'", '"'),
    ):
        assert Request(controls=typed).controls == Request(controls=expected).controls


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("depth.png", "should be as in model=NAME,map=FILE"),
        ("model=a,map=b,model=c,map=d", "with a ; before the next"),
        ("model=a", "control 1: map is missing"),
        ("model=a,map=b,weight=1", "control 1: weight is none of model, map, strength"),
        ("model=a,map=b;model=a,map=b,strength=3", "control 2: strength should be less than or equal to 2"),
        ("model=a,map=b,start=0.5,end=0.2", "control 1 should have its start below its end"),
        ("model=a,map=b;" * 5, "at most 4"),
    ],
)
def test_a_bad_control_is_named(typed, message):
    with pytest.raises(SdfastError, match=message):
        Request(controls=typed)
