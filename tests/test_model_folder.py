"""The user's model folder, and the LoRAs and embeddings that prompts name in it."""

import argparse
import copy
import os
import shutil
from types import SimpleNamespace

import numpy as np
import original_layout
import pytest
import torch
from safetensors.torch import save_file

from sdfast import Engine, Request, SdfastError
from sdfast.batch.earlier import earlier_fingerprint
from sdfast.cli.options import ModelFlags
from sdfast.inputs.prompts.tokens import tokenize
from sdfast.models import Model, ModelFolder, load_model
from sdfast.models.parts.embeddings import add_embeddings

KINDS = ("checkpoint", "LoRA", "VAE", "ControlNet", "embedding")
LAYOUTS = {
    "automatic1111": (
        "models/Stable-diffusion",
        "models/Lora",
        "models/VAE",
        "models/ControlNet",
        "embeddings",
    ),
    "comfyui": tuple(
        f"models/{name}" for name in ("checkpoints", "loras", "vae", "controlnet", "embeddings")
    ),
}
LAYER = "lora_unet_mid_block_attentions_0_proj_out"
PHRASE = "red fox"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.fp16.safetensors"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inside", ["", "models"])
def test_a_folder_works_as_it_is(tmp_path, layout, inside):
    for kind, place in zip(KINDS, LAYOUTS[layout], strict=True):
        touch(tmp_path / place, f"{kind} v1.5.safetensors", "SD15/Ink.SafeTensors", "old.ckpt")
        touch(tmp_path / place, "Put files here.txt", "SD15/Ink.preview.png", "._Ink.safetensors")
    folder = ModelFolder(tmp_path / inside)
    for kind, place in zip(KINDS, LAYOUTS[layout], strict=True):
        assert sorted(folder.names(kind)) == sorted([f"{kind} v1.5", "SD15/Ink"])
        assert folder.find(kind, f"{kind} V1.5") == tmp_path / place / f"{kind} v1.5.safetensors"
        for name in ("ink", "sd15/INK", r"SD15\Ink.safetensors"):
            assert folder.find(kind, name) == tmp_path / place / "SD15/Ink.SafeTensors"
        assert folder.find(kind, "nk") is None


def test_links_neighbours_and_later_changes(tmp_path):
    touch(tmp_path, "elsewhere/ink.safetensors", "ui/models/Lora/a/twin.safetensors")
    touch(tmp_path / "ui/models/Stable-diffusion", "a.ckpt", "a.safetensors", "a.vae.safetensors")
    touch(tmp_path / "ui/extensions/sd-webui-controlnet/models/depth", "config.json", DIFFUSERS_WEIGHTS)
    loras = tmp_path / "ui/models/Lora"
    (loras / "linked").symlink_to(tmp_path / "elsewhere")
    (loras / "a/loop").symlink_to(loras)
    folder = ModelFolder(tmp_path / "ui")
    assert list(map(folder.names, KINDS)) == [["a"], ["a/twin", "linked/ink"], [], ["depth"], []]
    assert folder.find("LoRA", "twin") == loras / "a/twin.safetensors"
    (loras / "a/twin.safetensors").unlink()
    touch(loras, "b/twin.safetensors", "c/twin.safetensors")
    with pytest.raises(SdfastError, match="could be b/twin or c/twin"):
        folder.find("LoRA", "twin")
    touch(loras, "twin.safetensors")
    assert folder.find("LoRA", "twin") == loras / "twin.safetensors"
    for root, message in (("absent", "there is no model folder"), ("elsewhere", "is not a model folder")):
        with pytest.raises(SdfastError, match=message):
            ModelFolder(tmp_path / root)


def test_a_stray_config_hides_nothing(tmp_path):
    touch(
        tmp_path / "loras/styles", "config.json", "model_index.json", "ink.safetensors", "a/wet.safetensors"
    )
    touch(tmp_path / "controlnet/xl", "config.json", DIFFUSERS_WEIGHTS, "pose.safetensors")
    folder = ModelFolder(tmp_path)
    assert folder.names("LoRA") == ["styles/a/wet", "styles/ink"]
    assert folder.names("ControlNet") == ["xl", "xl/pose"]


def test_folders_that_link_to_each_other_are_read_once_and_named_by_any_way(tmp_path):
    loras, letters = tmp_path / "loras", "abcdefghijklmn"
    touch(loras, *(f"{letter}/{letter}{letter}.safetensors" for letter in letters))
    for here in letters:
        for there in letters:
            (loras / here / f"to-{there}").symlink_to(loras / there)
    (loras / "b/aa.safetensors").symlink_to(loras / "a/aa.safetensors")
    (loras / "c/aa.safetensors").hardlink_to(loras / "a/aa.safetensors")
    folder = ModelFolder(tmp_path)
    assert folder.names("LoRA") == sorted(["b/aa", "c/aa", *(f"{each}/{each}{each}" for each in letters)])
    assert folder.find("LoRA", "aa") == loras / "a/aa.safetensors"
    assert folder.find("LoRA", "a/to-c/To-N/nn") == loras / "n/nn.safetensors"
    assert folder.find("LoRA", "a/to-c/nn") is None


def test_a_missing_name_costs_no_walk_until_the_folder_changes(tmp_path, monkeypatch):
    loras, read, scandir = tmp_path / "loras", [], os.scandir
    touch(loras, "styles/ink.safetensors")
    for each in (loras, loras / "styles"):
        os.utime(each, (0, 0))
    folder = ModelFolder(tmp_path)
    monkeypatch.setattr(os, "scandir", lambda path: read.append(path) or scandir(path))
    assert [folder.find("LoRA", name) for name in ("new", "new", "other")] == [None] * 3
    assert read.count(loras / "styles") == 1
    touch(loras, "styles/new.safetensors")
    assert folder.find("LoRA", "new") == loras / "styles/new.safetensors"


def test_a_lora_is_found_by_its_name_in_training_too(tmp_path):
    touch(tmp_path, "loras/damaged.safetensors")
    for name, alias in {"ink_v2": "Inky", "paper": "ink_v2", "first": "last", "second": "last"}.items():
        save_file({}, tmp_path / f"loras/{name}.safetensors", {"ss_output_name": alias})
    folder = ModelFolder(tmp_path)
    assert (
        folder.find("LoRA", "inky") == folder.find("LoRA", "ink_v2") == tmp_path / "loras/ink_v2.safetensors"
    )
    with pytest.raises(SdfastError, match="could be first or second"):
        folder.find("LoRA", "last")


@pytest.mark.parametrize("inside", ["", "models"])
def test_the_folders_of_extra_model_paths(tmp_path, monkeypatch, inside):
    touch(tmp_path / "webui/models", "Stable-diffusion/dream.safetensors", "Lora/ink.safetensors")
    touch(tmp_path, "webui/models/LyCORIS/wet.safetensors", "disk/ink.safetensors", "comfy/models/.keep")
    monkeypatch.setenv("DISK", str(tmp_path / "disk"))
    (tmp_path / "comfy/extra_model_paths.yaml").write_text(
        """
        a111:
            base_path: ../webui/
            checkpoints: models\\Stable-diffusion
            vae: absent
            controlnet:
            loras: |
                 models/Lora
                 models/LyCORIS
        commented_out:
        other:
            is_default: true
            loras: $DISK
        """,
        "utf-8-sig",
        newline="\r\n",
    )
    folder = ModelFolder(tmp_path / "comfy" / inside)
    assert list(map(folder.names, KINDS)) == [["dream"], ["ink", "wet"], [], [], []]
    assert folder.find("LoRA", "ink") == tmp_path / "disk/ink.safetensors"
    assert folder.without_paths(SdfastError(folder.find("LoRA", "wet"))) == "wet.safetensors"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a:\n\tloras: x", "line 2: found character"), ("loras: x", "indent"), ("words", "key: value")],
)
def test_faulty_extra_model_paths_are_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "extra_model_paths.yaml").write_text(text)
    with pytest.raises(SdfastError, match=f"extra_model_paths.yaml: .*{cause}"):
        ModelFolder(tmp_path)


@pytest.fixture(scope="module")
def plain(make_pipe):
    return Engine(make_pipe())


@pytest.fixture(scope="module")
def vectors(plain):
    """An embedding that means just what PHRASE does."""
    ids = plain.model.pipe.tokenizer(PHRASE, add_special_tokens=False).input_ids
    assert len(ids) > 2
    return plain.model.pipe.text_encoder.get_input_embeddings().weight[ids]


@pytest.fixture(scope="module")
def root(tiny_model, vectors, tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("comfyui"), torch.Generator().manual_seed(0)
    shutil.copytree(tiny_model, root / "diffusers/Tiny")
    touch(root, "loras/styles/pickled.pt", "loras/empty.safetensors", "embeddings/bad/cut.safetensors")
    for name, width in (("styles/Ink", 64), ("paper", 64), ("xl", 1280)):
        down, up = torch.randn(2, width, generator=generator), torch.randn(width, 2, generator=generator)
        bundle = {"bundle_emb.Inside.string_to_param.*": vectors} if name == "paper" else {}
        tensors = {f"{LAYER}.lora_down.weight": down, f"{LAYER}.lora_up.weight": up}
        save_file(tensors | bundle, root / f"loras/{name}.safetensors")
    for name, tensors in {
        "Fox-v1.2": {"emb_params": vectors},
        "fox": {"<fox>": vectors[0]},
        "bad/sd2": {"emb_params": torch.ones(2, 1024)},
        "bad/sdxl": {"clip_l": vectors, "clip_g": torch.ones(len(vectors), 1280)},
        "bad/nan": {"emb_params": vectors * torch.nan},
        "bad/long": {"emb_params": torch.ones(76, 32)},
    }.items():
        save_file(tensors, root / f"embeddings/{name}.safetensors")
    trained = {
        "string_to_token": {"*": 265},
        "string_to_param": {"*": torch.nn.Parameter(vectors)},
        "step": 9,
    }
    torch.save(trained, root / "embeddings/vixen.pt")
    torch.save(trained | {"settings": argparse.Namespace()}, root / "embeddings/bad/objects.pt")
    held = torch.nn.ParameterDict(trained["string_to_param"])
    del held._keys  # which the PyTorch of the first trainers did not have
    torch.save(trained | {"string_to_param": held}, root / "embeddings/first.pt")
    (root / "embeddings/toy").mkdir()
    torch.save({"<Cat-toy>": vectors}, root / "embeddings/toy/learned_embeds.bin")
    torch.save({"<wide>": torch.ones(1024)}, root / "embeddings/bad/learned_embeds.bin")
    touch(root, "embeddings/bad/torn.bin", "embeddings/bad/drawn.PNG", "embeddings/bad/cracked.pth")
    touch(root, "embeddings/first.png")  # a preview
    return root


@pytest.fixture(scope="module")
def engine(root):
    return ModelFlags(model="tiny", models=root, device="cpu").load()


def request(prompt, **fields):
    return Request(
        **{"scribble": "unused", "added_prompt": "", "negative_prompt": ""} | fields, prompt=prompt
    )


@pytest.fixture
def draw(scribble):
    def draw(engine, prompt, kernels=True):
        asked = request(prompt, scribble=scribble, size=32, steps=1, seed=1)
        return np.array(engine.generate(asked, kernels).images, int)

    return draw


def test_the_flags_take_the_folders_names(hub, plain, vectors, root, tmp_path):
    shutil.copytree(root / "loras", tmp_path / "Lora")
    for name, weights in {
        "Stable-diffusion/sd/Dream": original_layout.checkpoint(plain.model.pipe),
        "ControlNet/Lines": original_layout.controlnet(plain.model.pipe),
        "VAE/Ft": original_layout.vae(plain.model.pipe),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        save_file(weights, tmp_path / f"{name}.safetensors")
    options = {"controlnet": "lines", "vae": "ft.safetensors", "loras": ["paper:0.5"]}
    model = load_model("SD/dream", models=tmp_path, device="cpu", **options)
    names = {"Model": "Dream", "VAE": "Ft", "LoRAs": "paper:0.5", "ControlNet": "Lines"}
    assert model.labels.items() > names.items()
    table = model.pipe.text_encoder.get_input_embeddings()
    assert torch.equal(
        table(model.read_prompts(request("inside")).tokens.ids[1, 0, 1:])[: len(vectors)], vectors
    )
    with pytest.raises(SdfastError, match="has no LoRA 'papre': did you mean paper"):
        model.set_loras(["papre"])
    with pytest.raises(SdfastError, match="pickled weights can run code"):
        model.set_loras(["pickled"])


def test_a_prompts_lora_is_that_lora_for_one_picture(engine, draw):
    model = engine.model
    engine.set_loras(["paper", "ink:0.8"])
    both = draw(engine, "a house")
    engine.set_loras(["paper"])
    alone, labels = draw(engine, "a house"), model.labels
    assert abs(both - alone).max() > 3
    for prompt in ("a <lora:ink:0.8>house", "<lyco:Styles/INK: 0.5 >a house<lora:ink:0,3>"):
        assert (draw(engine, prompt) == both).all()
    assert (model.loras, model.labels) == (("paper",), labels)
    engine.set_loras(["paper"])
    assert (draw(engine, "a house<lora:ink:0.8>") == both).all()
    assert (draw(engine, "a house") == alone).all()
    engine.set_loras([])


def test_reading_a_prompt_changes_nothing_and_the_same_loras_cost_nothing(engine, monkeypatch):
    model = engine.model
    loras = model.read_prompts(request("<lora:ink>")).loras
    assert not model.pipe.get_list_adapters()
    assert model.use_prompt_loras(loras)
    with monkeypatch.context() as patch:
        patch.setattr(model, "pipe", None)
        assert not model.use_prompt_loras(list(loras))
    assert model.use_prompt_loras(()) and not model.pipe.get_list_adapters()


@pytest.mark.parametrize(
    ("tag", "notice"),
    [
        ("<lora:absent:1>", "has no such LoRA"),
        ("<lora:../loras/paper:1>", "has no such LoRA"),
        ("<lora:ink:strong>", "should be a number"),
        ("<lora:ink:1e9>", "from -100 to 100"),
        ("<lora:pickled:1>", "pickled weights"),
        ("<hypernet:ink:1>", "not supported"),
    ],
)
def test_a_tag_that_cannot_be_followed_is_left_out_with_a_notice(engine, root, tag, notice):
    prompts = engine.model.read_prompts(request(f"a house {tag}"))
    assert torch.equal(prompts.tokens.ids, engine.model.read_prompts(request("a house")).tokens.ids)
    (text,) = prompts.notices
    assert not prompts.loras and notice in text and str(root) not in text


def test_the_other_notices_and_refusals_of_tags(engine, plain, root):
    def notices(model, prompt, **fields):
        return " ".join(model.read_prompts(request(prompt, **fields)).notices)

    assert "--models" in notices(plain.model, "<lora:ink:1>")
    assert "negative prompt" in notices(engine.model, "", negative_prompt="<lora:ink:1>")
    assert "weight 0.5 throughout" in notices(engine.model, "<lora:ink:0.5:0.9>")
    assert "inside a LoRA" in notices(engine.model, "<lora:paper> inside")
    assert notices(engine.model, "<lora:ink> inside") == ""
    with pytest.raises(SdfastError, match="the limit is 20"):
        notices(engine.model, "<lora:ink>" * 21)
    for name, message in (("xl", "does not fit"), ("empty", "cannot load")):
        with pytest.raises(SdfastError, match=message) as error:
            engine.model.use_prompt_loras(engine.model.read_prompts(request(f"<lora:{name}>")).loras)
        assert str(root) not in str(error.value)


def test_an_embedding_gives_the_picture_of_the_words_that_it_stands_for(engine, plain, draw):
    expected = draw(plain, f"a ({PHRASE}:1.3), asleep")
    assert (draw(engine, "a (FOX-v1.2:1.3), asleep") == expected).all()
    assert abs(draw(engine, "a (embedding:vixen.pt:1.3), asleep", kernels=False) - expected).max() <= 1
    assert abs(draw(engine, "a (fox:1.3), asleep") - expected).max() > 3


@pytest.mark.parametrize("name", ["first", "<cat-toy>", "embedding:toy/learned_embeds.bin"])
def test_embeddings_as_other_trainers_store_them(engine, vectors, name):
    prompts = engine.model.read_prompts(request(name, guidance=1))
    table = engine.model.pipe.text_encoder.get_input_embeddings().weight
    assert torch.equal(table[prompts.tokens.ids[0, 0, 1 : len(vectors) + 1]], vectors) and not prompts.notices


def test_embeddings_change_nothing_else(engine, plain):
    asked = request("Foxes, a firefox (and vixens:1.2)")
    assert torch.equal(
        engine.model.read_prompts(asked).tokens.ids, plain.model.read_prompts(asked).tokens.ids
    )
    assert earlier_fingerprint(engine.model) == earlier_fingerprint(plain.model)


def test_an_embedding_is_not_cut_between_chunks(engine, vectors):
    ids = tokenize(engine.model.pipe.tokenizer, ["a " * 73 + "vixen"], engine.model.embeddings).ids[0]
    assert ids[1, 1 : len(vectors) + 1].tolist() == list(engine.model.embeddings.ids["vixen"])


@pytest.mark.parametrize(
    ("name", "notice"),
    [
        ("sd2", "is an SD 2 embedding, but the model is of the SD 1.5 family"),
        ("sdxl", "is an SDXL embedding, but the model is of the SD 1.5 family"),
        ("nan", "not finite"),
        ("long", "from 1 to 75 vectors"),
        ("cut", "damaged"),
        ("objects", "more than plain tensors"),
        ("<wide>", "is an SD 2 embedding"),
        ("torn", "damaged"),
        ("cracked", "damaged"),
        ("drawn", "inside a picture"),
        ("embedding:cut.safetensors", "cut is damaged"),
        ("embedding:absent", "absent is not in the model folder"),
    ],
)
def test_an_unusable_embedding_is_read_as_words_with_a_notice(engine, plain, name, notice):
    asked = request("a house", negative_prompt=f"({name}:1.2)")
    prompts = engine.model.read_prompts(asked)
    assert torch.equal(prompts.tokens.ids, plain.model.read_prompts(asked).tokens.ids)
    (text,) = prompts.notices
    assert notice in text


def test_two_encoders_get_their_own_vectors_and_still_pool_at_the_end_token(plain, vectors, tmp_path):
    """As in SDXL, whose configs name a wrong end token, so that CLIP takes the highest id for it."""
    config = copy.deepcopy(plain.model.pipe.text_encoder.config)
    config.eos_token_id = 2
    first, second = (type(plain.model.pipe.text_encoder)(copy.deepcopy(config)).eval() for _ in range(2))
    pipe = SimpleNamespace(text_encoder=first, text_encoder_2=second, config={})
    pipe.tokenizer = pipe.tokenizer_2 = plain.model.pipe.tokenizer
    pipe.unet = SimpleNamespace(config={"addition_embed_type": "text_time"})
    save_file({"clip_g": -vectors, "clip_l": vectors}, tmp_path / "fox.safetensors")
    model = Model(pipe, embeddings=add_embeddings(pipe, {"fox": tmp_path / "fox.safetensors"}, []))
    ids, end = model.read_prompts(request("fox", guidance=1)).tokens.ids[0], len(vectors) + 1
    for encoder, expected in ((first, vectors), (second, -vectors)):
        assert torch.equal(encoder.get_input_embeddings()(ids[0, 1:end]), expected)
        output = encoder(ids)
        assert torch.equal(output.pooler_output, output.last_hidden_state[:, end])
