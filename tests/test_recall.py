"""Pictures with settings, from other tools and from sdfast, as the page receives them."""

import io
import json
import random
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from sdfast import Request, SdfastError
from sdfast.inputs.parameters.png import png_info
from sdfast.inputs.parameters.recall import recall
from sdfast.server.menu import Menu
from sdfast.web.uploads import read_upload

COMMON = {"prompt": "a fox", "negative_prompt": "blur", "steps": 24, "guidance": 6, "seed": 77}
HEAD = "a fox\nNegative prompt: blur\nSteps: 24, "
TAIL = "CFG scale: 6, Seed: 77"


def drop(ink="auto", info=None, **texts):
    info, file = info or PngInfo(), io.BytesIO()
    for key, text in texts.items():
        info.add_text(key, text if isinstance(text, str) else json.dumps(text))
    Image.new("RGB", (32, 32), "white").save(file, "PNG", pnginfo=info)
    return read_upload(file.getvalue(), ink, Menu([], []))


def left(found):
    return "".join(found["notices"]).removeprefix("Not taken from the picture: ").removesuffix(".")


@pytest.mark.parametrize(
    ("middle", "taken", "listed"),
    [
        (
            "Sampler: DPM++ 2M SDE, Schedule type: Exponential, Clip skip: 2, Version: f2.0",
            {"sampler": "dpmpp-2m-sde", "schedule": "exponential", "clip_skip": 2},
            "",
        ),
        ("Sampler: DPM++ SDE Karras", {"sampler": "dpmpp-sde", "schedule": "karras"}, ""),
        ("Sampler: Euler a, Schedule type: Karras", {"sampler": "euler-a", "schedule": "karras"}, ""),
        ("Sampler: Euler, Schedule type: Automatic", {"sampler": "euler", "schedule": "default"}, ""),
        (
            "Sampler: LCM, Schedule type: Karras",
            {"sampler": "lcm", "schedule": "default"},
            "schedule: Karras",
        ),
        ("Sampler: Euler, Schedule type: KL Optimal", {"sampler": "euler"}, "schedule: KL Optimal"),
        (
            "Sampler: Euler, Schedule type: Beta, Variation seed: 7, Variation seed strength: 0.2",
            {"sampler": "euler", "schedule": "beta", "variation_seed": 7, "variation_strength": 0.2},
            "",
        ),
        ("Sampler: Heun, Schedule type: Karras", {}, "sampler: Heun; schedule: Karras"),
        ("Size: 512x768, Hires upscale: 2", {}, "size: 512x768; Hires upscale: 2"),
        ("Size: 4096x4096, Clip skip: 40", {}, "clip skip: 40; size: 4096x4096"),
        ('Hashes: {"vae": "a", "Seed": 1}, Extra: [{"a": 1, "b": 2}]', {}, 'Extra: [{"a": 1, "b": 2}]'),
        ("Styles: one, two, Tiles (px.): 96", {}, "Styles: one; Tiles (px.): 96"),
    ],
)
def test_automatic1111_and_forge(middle, taken, listed):
    found = drop(parameters=f"{HEAD}{middle}, {TAIL}")
    assert (COMMON | taken).items() <= found["settings"].items()
    assert left(found) == listed
    assert "size" not in found["settings"] and "sketch" not in found
    assert ("schedule" in found["settings"]) == ("sampler" in taken)


def test_lines_after_the_settings_are_listed():
    found = drop(parameters=f"{HEAD}{TAIL}\nTemplate: a {{fox|cat}},\nsleeping\nNegative Template: blur")
    assert COMMON.items() <= found["settings"].items()
    assert left(found) == "Template: a {fox|cat},; Negative Template: blur"


@pytest.mark.parametrize(
    "settings",
    [
        {"prompt": "a fox", "negative_prompt": "blur", "guidance_scale": 6, "seed": "77", "steps": 24},
        {"prompt": "a fox", "negativeprompt": "blur", "cfgscale": 6.0, "seed": 77, "steps": 24},
    ],
)
def test_settings_in_json(settings):
    for wrap in (dict, lambda inner: {"sui_image_params": inner}):
        found = drop(parameters=wrap(settings | {"sharpness": 2, "loras": [], "base_model": "dream"}))
        assert COMMON.items() <= found["settings"].items()
        assert (left(found), found["model"]) == ("sharpness: 2", "dream")


@pytest.mark.parametrize("name", ["a1111.jpg", "a1111.webp", "invokeai.png", "novelai.png"])
def test_other_formats_and_tools(name):
    found = recall(Path(__file__).with_name("cases") / f"settings-{name}")
    expected = {"prompt": "a copper kettle 0", "negative_prompt": "fog", "seed": 54362499, "steps": 7}
    expected |= {"guidance": 5.5, "sampler": "euler-a", "size": (64, 64), "added_prompt": ""}
    assert expected.items() <= found.fields.items() and not found.left


@pytest.mark.parametrize(
    ("name", "encoding"),
    [(b"UNICODE\0", "utf-16-be"), (b"UNICODE\0", "utf-16-le"), (b"UNICODE\0", "utf-16"), (bytes(8), "utf-8")],
)
def test_an_exif_comment_in_any_encoding(tmp_path, name, encoding):
    def save(text):
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: name + text.encode(encoding)}
        Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=exif)
        return tmp_path / "a.jpg"

    assert recall(save(f"\u732b, {HEAD}{TAIL}\0")).fields["prompt"] == "\u732b, a fox"
    assert recall(save("Screenshot")) is None


def test_invokeai_names_and_counts_in_its_own_way():
    settings = {"positive_prompt": "a fox++", "scheduler": "dpmpp_2m_sde_k", "clip_skip": 1, "strength": 0.4}
    found = drop(invokeai_metadata=settings | {"model": {"name": "dream"}, "seamless_x": False, "vae": None})
    expected = {"sampler": "dpmpp-2m-sde", "schedule": "karras", "clip_skip": 2, "denoise": 0.4}
    assert expected.items() <= found["settings"].items() and found["model"] == "dream"
    assert left(found) == "the weights word+ and (word)1.2"


def test_novelai_may_hold_its_prompt_apart():
    comment = {"scale": 6, "sampler": "k_dpmpp_2m", "noise_schedule": "exponential", "sm": True}
    found = drop(Software="NovelAI", Description="a {fox}", Comment=comment)
    expected = {"prompt": "a {fox}", "guidance": 6, "sampler": "dpmpp-2m", "schedule": "exponential"}
    assert expected.items() <= found["settings"].items()
    assert left(found) == "sm: True; the weights {word} and 1.2::word::"


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def graph():
    sampler = {"model": ["2", 0], "positive": ["6", 0], "negative": ["6", 1], "cfg": 6}
    sampler |= {"sampler_name": "dpmpp_2m_sde_gpu", "scheduler": "karras"}
    return {
        "0": node("KSampler", **sampler, latent_image=["9", 0], seed=1, steps=5, denoise=0.4),
        "1": node("CheckpointLoaderSimple", ckpt_name="sd15\\dream.safetensors"),
        "2": node("LoraLoader", model=["1", 0], clip=["1", 1], lora_name="ink.safetensors"),
        "3": node("CLIPSetLastLayer", clip=["2", 1], stop_at_clip_layer=-2),
        "4": node("CLIPTextEncode", clip=["3", 0], text="blur"),
        "5": node("CLIPTextEncode", clip=["3", 0], text="a fox"),
        "6": node("ControlNetApplyAdvanced", positive=["5", 0], negative=["4", 0]),
        "7": node("EmptyLatentImage", width=512, height=768),
        "8": node("PrimitiveInt", value=77),
        "9": node("KSampler", **sampler, latent_image=["7", 0], seed=["8", 0], steps=24, denoise=1.0),
    }


def test_comfyui_gives_its_first_pass():
    found = drop(prompt=graph())
    expected = COMMON | {"sampler": "dpmpp-2m-sde", "schedule": "karras", "clip_skip": 2}
    assert expected.items() <= found["settings"].items() and found["model"] == "dream"
    assert left(found) == (
        "size: 512x768; later passes: 1; nodes: LoraLoader ink, ControlNetApplyAdvanced, PrimitiveInt"
    )


def test_a_region_in_comfyui_gives_neither_the_size_nor_the_prompt():
    nodes = graph() | {
        "10": node("CLIPTextEncode", clip=["3", 0], text="a moon"),
        "11": node("ConditioningSetArea", conditioning=["10", 0], width=128, height=64),
        "12": node("ConditioningCombine", conditioning_1=["11", 0], conditioning_2=["6", 0]),
        "13": node("RepeatLatentBatch", samples=["7", 0]),
        "14": node("SetLatentNoiseMask", samples=["13", 0]),
    }
    nodes["9"]["inputs"] |= {"positive": ["12", 0], "latent_image": ["14", 0]}
    found = drop(prompt=nodes)
    assert found["settings"]["prompt"] == "a fox" and left(found).startswith("size: 512x768;")
    nodes["7"] = node("VAEEncode")
    assert "size" not in left(drop(prompt=nodes))


def test_any_damage_to_a_graph_or_a_line_leaves_valid_settings():
    draw = random.Random(0)
    for _ in range(60):
        nodes, line = graph(), list(f"{HEAD}Sampler: Euler, {TAIL}")
        for _ in range(6):
            inputs = draw.choice(list(nodes.values()))["inputs"]
            junk = [None, [], {}, "\ud800", -1, 1e400, [str(draw.randrange(11)), 0]]
            inputs[draw.choice(list(inputs))] = draw.choice(junk)
            line.insert(draw.randrange(len(line)), draw.choice('",:{[\n'))
        for found in (drop(prompt=nodes), drop(parameters="".join(line))):
            assert "sketch" in found or Request(scribble="a.png", **found["settings"])


@pytest.mark.parametrize("texts", [{"parameters": "Postprocess upscale by: 2"}, {"prompt": "a fox"}])
def test_an_image_whose_text_holds_no_settings_is_a_sketch(texts):
    assert drop(**texts).keys() == {"sketch", "blank"}


def test_a_newer_sdfasts_picture_is_refused():
    with pytest.raises(SdfastError, match="newer sdfast"):
        drop(parameters=f"{HEAD}{TAIL}, sdfast: 3")


def test_photo_ink_traces_another_tools_picture_but_not_one_that_holds_its_scribble():
    assert "settings" not in drop("photo", parameters=HEAD + TAIL)
    request = Request(scribble="a.png", prompt="a\nNegative prompt: b", seed=3, size=32)
    info = png_info(request, Image.new("L", (32, 32), 255), {})
    found = drop("photo", info)
    assert found == drop("auto", info) and not found["blank"] and found["settings"]["seed"] == 3


def test_a_seed_that_javascript_would_round_becomes_one_with_the_same_noise():
    found = drop(parameters=f"{HEAD}Seed: {2**63 + 5}")
    assert found["settings"]["seed"] == 5 and "5 gives the same picture" in found["notices"][0]
    assert drop(parameters=f"{HEAD}Seed: {2**53 - 1}")["settings"]["seed"] == 2**53 - 1
