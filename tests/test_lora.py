import numpy as np
import pytest
import torch
from diffusers import StableDiffusionControlNetPipeline
from safetensors.torch import load_file, save_file

from sdfast import Engine, Request, SdfastError
from sdfast.models.lora import split_weight

RANK = 2
ATTENTION = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1"
LAYERS = [
    f"{ATTENTION}.to_q",
    f"{ATTENTION}.to_out.0",
    "unet.down_blocks.0.attentions.0.proj_in",
    "unet.up_blocks.2.resnets.1.conv2",
    "unet.up_blocks.2.resnets.1.time_emb_proj",
    "text_encoder.encoder.layers.0.self_attn.v_proj",
]


def kohya(layer):
    path = layer.replace("text_encoder.", "te.text_model.").replace(".", "_")
    return f"lora_{path}.lora_down.weight", f"lora_{path}.lora_up.weight", f"lora_{path}.alpha"


def diffusers(layer):
    path = layer.replace("text_encoder.", "text_encoder.text_model.")
    return f"{path}.lora_A.weight", f"{path}.lora_B.weight", None


def old_diffusers(layer):
    if layer.startswith("text_encoder"):
        path = layer.replace("text_encoder.", "text_encoder.text_model.") + ".lora_linear_layer"
    elif layer.startswith(ATTENTION):
        path = layer.replace(".to_", ".processor.to_").removesuffix(".0") + "_lora"
    else:
        path = f"{layer}.lora"
    return f"{path}.down.weight", f"{path}.up.weight", None


def find(pipe, layer):
    role, _, path = layer.partition(".")
    return getattr(pipe, role).get_submodule(path)


@pytest.fixture(scope="module")
def engine(make_pipe):
    return Engine(make_pipe())


@pytest.fixture(scope="module")
def factors(engine):
    generator, factors = torch.Generator().manual_seed(0), {}
    for layer in LAYERS:
        outputs, *inputs = find(engine.model.pipe, layer).weight.shape
        down = torch.randn(RANK, *inputs, generator=generator) / np.prod(inputs) ** 0.5
        factors[layer] = down, torch.randn(outputs, RANK, *[1] * len(inputs[1:]), generator=generator) / 2
    return factors


@pytest.fixture
def write(factors, tmp_path):
    """Every format holds the same update: kohya's has twice the factor and half the alpha."""

    def write(names):
        weights = {}
        for layer, (down, up) in factors.items():
            down_key, up_key, alpha_key = names(layer)
            weights |= {down_key: down, up_key: up * 2 if alpha_key else up}
            weights |= {alpha_key: torch.tensor(RANK / 2)} if alpha_key else {}
        save_file(weights, tmp_path / f"{names.__name__}.safetensors")
        return tmp_path / f"{names.__name__}.safetensors"

    return write


@pytest.fixture
def draw(scribble):
    request = Request(scribble=scribble, prompt="a house", seed=1, size=32, steps=1)
    return lambda engine, kernels=True: np.array(engine.generate(request, kernels).images, int)


@pytest.fixture(scope="module")
def merged(make_pipe, factors):
    """The update at weight 0.8, added to the weights by hand."""
    pipe = make_pipe()
    for layer, (down, up) in factors.items():
        weight = find(pipe, layer).weight
        weight += 0.8 * (up.flatten(1) @ down.flatten(1)).view(weight.shape)
    return Engine(pipe)


@pytest.mark.parametrize("names", [kohya, diffusers, old_diffusers])
def test_each_format_adds_its_update_with_kernels_on_and_off(engine, merged, write, draw, names):
    engine.set_loras([f"{write(names)}:0.8"])
    expected = draw(merged, kernels=False)
    assert abs(draw(engine) - expected).max() <= 1
    assert abs(draw(engine, kernels=False) - expected).max() <= 1


def test_several_loras_add_up(engine, merged, write, draw):
    engine.set_loras([f"{write(kohya)}:1.3", f"{write(diffusers)}:-0,5"])
    assert abs(draw(engine) - draw(merged)).max() <= 1
    assert engine.model.labels["LoRAs"] == "kohya:1.3, diffusers:-0.5"


def test_an_alpha_in_the_files_header_counts(engine, merged, write, draw, factors, tmp_path):
    layers = {"unet": {}, "text_encoder": {}}
    for layer, (down, up) in factors.items():
        role, _, path = layer.partition(".")
        layers[role] |= {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}
    StableDiffusionControlNetPipeline.save_lora_weights(
        tmp_path / "trained",
        **{f"{role}_lora_layers": weights for role, weights in layers.items()},
        **{f"{role}_lora_adapter_metadata": {"r": RANK, "lora_alpha": 2 * RANK} for role in layers},
    )
    engine.set_loras([f"{tmp_path / 'trained'}:0.4"])
    assert abs(draw(engine) - draw(merged)).max() <= 1


@pytest.mark.parametrize("alpha", ['"2"', '"two"'])
def test_an_alpha_may_be_text(engine, merged, write, draw, alpha):
    file = write(diffusers)
    settings = (
        f'{{"unet.lora_alpha": {alpha}, "text_encoder.lora_alpha": {alpha}, "unet.use_rslora": "False"}}'
    )
    save_file({k: v.clone() for k, v in load_file(file).items()}, file, {"lora_adapter_metadata": settings})
    if alpha == '"two"':
        with pytest.raises(SdfastError, match="its lora_alpha should be a number, not 'two'"):
            engine.set_loras([file])
    else:
        engine.set_loras([f"{file}:{0.8 * RANK / 2}"])
        assert np.abs(draw(engine) - draw(merged)).max() <= 1


def test_updates_to_norms_and_biases_apply_and_leave_no_drift(engine, make_pipe, draw, tmp_path):
    resnet, block = "unet.mid_block.resnets.0", "unet.mid_block.attentions.0.transformer_blocks.0"
    places = {
        "lora_unet_middle_block_0_in_layers_0.w_norm": (f"{resnet}.norm1", "weight"),
        "diffusion_model.middle_block.0.out_layers.0.diff": (f"{resnet}.norm2", "weight"),
        "diffusion_model.middle_block.0.in_layers.2.diff": (f"{resnet}.conv1", "weight"),
        "diffusion_model.out.0.diff_b": ("unet.conv_norm_out", "bias"),
        f"lora_{block.replace('.', '_')}_norm2.b_norm": (f"{block}.norm2", "bias"),
        "lora_te_text_model_final_layer_norm.w_norm": ("text_encoder.final_layer_norm", "weight"),
        f"{block}.ff.net.2.lora_B.bias": (f"{block}.ff.net.2", "bias"),
    }
    by_hand, generator, stored = make_pipe(), torch.Generator().manual_seed(0), {}
    for key, (layer, role) in places.items():
        own = getattr(find(by_hand, layer), role)
        stored[key] = torch.randn(own.shape, generator=generator) / own[0].numel() ** 0.5
        own += 0.7 * stored[key] * (2 if "lora_B" in key else 1)
    rows, columns = find(by_hand, f"{block}.ff.net.2").weight.shape
    plain = {
        "lora_A.weight": torch.zeros(1, columns),
        "lora_B.weight": torch.zeros(rows, 1),
        "alpha": torch.tensor(2.0),
    }
    save_file(
        stored | {f"{block}.ff.net.2.{role}": plain[role] for role in plain},
        file := tmp_path / "a.safetensors",
    )

    engine.set_loras([])
    before, expected = draw(engine), draw(Engine(by_hand))
    for loras in ([f"{file}:0.7"], [f"{file}:0.3"], [f"{file}:0.3", f"{file}:0.4"]):
        engine.set_loras(loras)
        for kernels in (True, False):
            assert (np.abs(draw(engine, kernels) - expected).max() <= 1) == (loras != [f"{file}:0.3"])
    engine.set_loras([])
    assert (draw(engine) == before).all()

    save_file({"unet.conv_norm_out.diff_b": torch.ones(32)}, file)  # with no layer of PEFT's
    engine.set_loras([file])
    assert np.abs(draw(engine) - before).max() > 3


def test_a_change_takes_effect_at_once_and_leaves_no_drift_in_fp16(make_pipe, write, draw):
    engine, file = Engine(make_pipe(dtype=torch.float16)), write(kohya)
    weights = {key: value.clone() for key, value in engine.model.pipe.unet.state_dict().items()}
    pictures = []
    for loras in ([], [file], [f"{file}:0.3"], [file], []):
        engine.set_loras(loras)
        pictures.append(draw(engine))
    assert abs(pictures[0] - pictures[1]).max() > 3 < abs(pictures[1] - pictures[2]).max()
    assert (pictures[1] == pictures[3]).all() and (pictures[0] == pictures[4]).all()
    after = engine.model.pipe.unet.state_dict()
    assert after.keys() == weights.keys() and all(torch.equal(after[key], weights[key]) for key in weights)


def test_a_change_touches_only_what_it_must(engine, write, factors, tmp_path, monkeypatch):
    both, unet_only = write(kohya), tmp_path / "unet.safetensors"
    save_file(dict(zip(kohya(LAYERS[0]), factors[LAYERS[0]], strict=False)), unet_only)
    engine.set_loras([unet_only, both])

    def state(network):
        scales = [list(vars(module).get("scaling", {}).items()) for module in network.modules()]
        return [*network.modules(), *map(id, network.parameters())], scales

    text = state(engine.model.pipe.text_encoder)
    monkeypatch.delattr("sdfast.models.lora.adapters.read_changes")
    engine.set_loras([both])
    assert state(engine.model.pipe.text_encoder) == text
    parts, scales = state(engine.model.pipe.unet)
    engine.set_loras([f"{both}:0.5"])
    assert state(engine.model.pipe.unet) == (
        parts,
        [[(name, s / 2) for name, s in layer] for layer in scales],
    )


def test_a_file_that_was_written_again_is_read_again(engine, merged, write, draw, factors):
    file = write(kohya)
    file.rename(final := file.with_stem("final"))
    save_file(dict(zip(kohya(LAYERS[0]), factors[LAYERS[0]], strict=False)), file)
    engine.set_loras([f"{file}:0.8"])
    file.write_bytes(final.read_bytes())
    engine.set_loras([f"{file}:0.8"])
    assert abs(draw(engine) - draw(merged)).max() <= 1


def test_diffusers_own_methods_see_the_adapters_and_are_undone(engine, merged, write, draw):
    pipe, loras, expected = engine.model.pipe, [f"{write(kohya)}:0.8"], draw(merged)
    engine.set_loras([write(kohya)])
    (name,) = pipe.get_active_adapters()
    assert pipe.get_list_adapters() == {"unet": [name], "text_encoder": [name]}
    pipe.set_adapters(name, 0.8)
    assert abs(draw(engine, kernels=False) - expected).max() <= 1
    for edit in (
        pipe.disable_lora,
        pipe.unet.unload_lora,
        lambda: pipe.delete_adapters(name),
        lambda: pipe.unet.load_lora_adapter(
            write(diffusers), "unet", adapter_name="other", use_safetensors=True
        ),
    ):
        edit()
        assert abs(draw(engine, kernels=False) - expected).max() > 3
        engine.set_loras(loras)
        assert abs(draw(engine) - expected).max() <= 1
    engine.set_loras([])
    assert pipe.get_list_adapters() == {}


DOWN, UP, ALPHA = kohya(LAYERS[0])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({DOWN: torch.ones(2, 2048), UP: torch.ones(32, 2)}, "another build"),
        (
            {key: torch.ones(2, 2) for key in kohya("te2.text_model.encoder.layers.0.mlp.fc1")[:2]},
            "an SDXL LoRA, but the model is of the SD 1.5 family",
        ),
        ({DOWN: torch.ones(2, 32)}, "half of the update"),
        ({DOWN: torch.full((2, 32), torch.nan), UP: torch.ones(32, 2)}, "damaged"),
        (
            {DOWN.replace("lora_down.weight", "oft_blocks"): torch.ones(2)},
            "not a LoRA, .* holds .*oft_blocks",
        ),
        ({DOWN: torch.ones(2, 32), UP: torch.ones(32, 3)}, "another build"),
        ({DOWN: torch.ones(2, 32), UP: torch.ones(32, 2), ALPHA: torch.tensor(torch.inf)}, "damaged"),
        ({DOWN: torch.ones(2, 32), UP: torch.ones(32, 2), ALPHA: torch.ones(2)}, "cannot load"),
        ({"unet.conv_norm_out.diff": torch.ones(7)}, "another build"),
        ({"unet.conv_norm_out.diff": torch.full((32,), torch.nan)}, "not finite"),
        ({}, "holds no weights"),
        (None, "cannot load"),
    ],
)
def test_a_lora_that_cannot_be_used_changes_nothing(engine, write, tmp_path, weights, message):
    good, bad = write(kohya), tmp_path / "bad.safetensors"
    bad.write_text("<html>Please log in</html>") if weights is None else save_file(weights, bad)
    engine.set_loras([good])
    layer = find(engine.model.pipe, LAYERS[0])
    with pytest.raises(SdfastError, match=message):
        engine.set_loras([good, bad])
    assert find(engine.model.pipe, LAYERS[0]) is layer
    assert engine.model.loras == (str(good),)


def test_a_weight_is_told_from_a_colon_in_the_path():
    assert split_weight(r"C:\loras\ink.safetensors") == (r"C:\loras\ink.safetensors", 1)
    assert split_weight(r"C:\loras\ink.safetensors:.5") == (r"C:\loras\ink.safetensors", 0.5)
    with pytest.raises(SdfastError, match="from -100 to 100"):
        split_weight("ink.safetensors:nan")
