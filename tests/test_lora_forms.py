"""LoHa, LoKr, DoRA and each spelling of a layer's name, against formulas written out here and PEFT's own."""

import copy
from types import SimpleNamespace

import original_layout
import peft
import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import save_file
from torch import nn

from sdfast.models import Model
from sdfast.models.lora.names import LayerNames
from sdfast.readers.modules import ModuleWeights

ATTENTION = "down_blocks.0.attentions.0"
LINEAR = f"{ATTENTION}.transformer_blocks.0.ff.net.0.proj"  # 32 to 256
POINT = "up_blocks.2.resnets.1.conv_shortcut"  # 64 to 32, 1x1
CONV = "down_blocks.1.resnets.0.conv1"  # 32 to 64, 3x3
STRIDED = "down_blocks.0.downsamplers.0.conv"
ALPHA = 1.5


@pytest.fixture(scope="module")
def model(make_pipe):
    return Model(make_pipe())


@pytest.fixture(autouse=True)
def _seeded_and_plain(model):
    torch.manual_seed(0)
    model.set_loras([])


def noise(*shape):
    return torch.randn(shape) / 4


def low_rank(shape, rank, tucker):
    """Factors a and b, a core or None, and the weight that they stand for, summed term by term."""
    outputs, inputs, *kernel = shape
    if not tucker:
        a, b = noise(outputs, rank), noise(rank, torch.Size(shape[1:]).numel())
        return a, b, None, sum(torch.outer(a[:, r], b[r]) for r in range(rank)).view(shape)
    a, b, core = noise(rank, outputs), noise(rank, inputs), noise(rank, rank, *kernel)
    terms = (torch.outer(a[i], b[j])[..., None, None] * core[i, j] for i in range(rank) for j in range(rank))
    return a, b, core, sum(terms)


def locon(shape, tucker=False):
    a, b, core, delta = low_rank(shape, 3, tucker)
    tensors = {"lora_up.weight": a, "lora_down.weight": b}
    if tucker:
        tensors = {"lora_up.weight": a.T[..., None, None], "lora_down.weight": b[..., None, None]}
    return tensors | {"lora_mid.weight": core}, delta * ALPHA / 3


def loha(shape, rank=3, tucker=False):
    tensors, delta = {}, ALPHA / rank
    for half in "12":
        a, b, core, weight = low_rank(shape, rank, tucker)
        tensors |= {f"hada_w{half}_a": a, f"hada_w{half}_b": b, f"hada_t{half}": core}
        delta = delta * weight
    return tensors, delta


def lokr(shape, low="", tucker=False):
    tensors, halves = {}, []
    for half, size in (("1", (4, 8)), ("2", (shape[0] // 4, shape[1] // 8, *shape[2:]))):
        a, b, core, weight = low_rank(size, 2, tucker and half == "2")
        factors = {f"lokr_w{half}_a": a, f"lokr_w{half}_b": b, f"lokr_t{half}": core}
        halves.append(weight if half in low else noise(*size))
        tensors |= factors if half in low else {f"lokr_w{half}": halves[-1]}
    blocks = torch.cat([torch.cat([value * halves[1] for value in row], 1) for row in halves[0]])
    if not low:  # LyCORIS is told to keep both halves whole by a rank, and alpha, that fp16 cannot hold
        return tensors | {"alpha": torch.tensor(torch.inf)}, blocks
    return tensors, blocks * ALPHA / 2


def assert_weight(model, path, expected):
    """Both as the kernels' packer merges the layer and as stock code runs it."""
    layer = model.pipe.unet.get_submodule(path)
    assert isinstance(layer, peft.tuners.lora.LoraLayer)
    torch.testing.assert_close(ModuleWeights({path: layer}, model.device)[f"{path}.weight"], expected)
    plain, x = copy.deepcopy(layer.base_layer), noise(1, expected.shape[1], *[6] * (expected.ndim - 2))
    plain.weight.data = expected
    torch.testing.assert_close(layer(x), plain(x))


@pytest.mark.parametrize("dora", [None, "output", "input"])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (locon, {}),
        (locon, {"tucker": True}),
        (loha, {}),
        (loha, {"rank": 8}),
        (loha, {"tucker": True}),
        (lokr, {}),
        (lokr, {"low": "1"}),
        (lokr, {"low": "2"}),
        (lokr, {"low": "12"}),
        (lokr, {"low": "2", "tucker": True}),
    ],
)
def test_each_of_lycoris_forms_adds_its_update(model, tmp_path, form, options, dora):
    stored, changes = {}, {}
    for path in [CONV, STRIDED] + [LINEAR, POINT] * ("tucker" not in options):
        weight = model.pipe.unet.get_submodule(path).weight
        tensors, delta = form(weight.shape, **options)
        if dora:
            others = [axis for axis in range(weight.ndim) if axis != (dora == "input")]
            lengths = (weight + delta).square().sum(others, keepdim=True).sqrt()
            tensors["dora_scale"] = torch.rand_like(lengths) + 0.5
            delta = (weight + delta) / lengths * tensors["dora_scale"] - weight
        changes[path] = weight.clone(), delta
        for role, tensor in ({"alpha": torch.tensor(ALPHA)} | tensors).items():
            if tensor is not None:
                stored[f"lora_unet_{path.replace('.', '_')}.{role}"] = tensor.contiguous()
    save_file(stored, tmp_path / "style.safetensors")
    for strength in (1, 0.6, -0.5):
        model.set_loras([f"{tmp_path / 'style.safetensors'}:{strength}"])
        for path, (weight, delta) in changes.items():
            assert_weight(model, path, weight + strength * delta)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (peft.LoraConfig, {"lora_alpha": 5, "use_rslora": True, "alpha_pattern": {"conv1": 1}}),
        (peft.LoraConfig, {"lora_alpha": 5, "use_dora": True}),
        (peft.LoHaConfig, {"alpha": 5}),
        (peft.LoHaConfig, {"alpha": 5, "use_effective_conv2d": True}),
        (peft.LoKrConfig, {"alpha": 5, "decompose_both": True, "use_effective_conv2d": True}),
        (peft.LoKrConfig, {"alpha": 5, "rank_pattern": {"conv1": 16}}),
    ],
)
def test_a_folder_that_peft_saved_gives_what_peft_merges(model, tmp_path, kind, options):
    paths, unet = [LINEAR, POINT, CONV], model.pipe.unet
    originals = {path: unet.get_submodule(path).weight for path in paths}
    trained = peft.get_peft_model(copy.deepcopy(unet), kind(r=2, target_modules=paths, **options))
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += noise(*parameter.shape)
    trained.save_pretrained(tmp_path)
    merged = trained.merge_and_unload()
    for strength in (1, 0.3):
        model.set_loras([f"{tmp_path}:{strength}"])
        for path in paths:
            assert_weight(model, path, originals[path].lerp(merged.get_submodule(path).weight, strength))


def paths_of(network):
    return [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def test_every_layer_is_found_by_its_original_name(model):
    unet = model.pipe.unet
    names = LayerNames([("unet", path) for path in paths_of(unet)], unet)
    originals = dict(zip(unet.state_dict(), original_layout.checkpoint(model.pipe), strict=False))
    for path in paths_of(unet):
        name = originals[f"{path}.weight"].removesuffix(".weight").removeprefix("model.diffusion_model.")
        for spelled in (f"lora_unet_{name.replace('.', '_')}", f"diffusion_model.{name}"):
            assert names.find(spelled) == ("unet", path)


def test_original_names_follow_the_unets_own_depth():
    """SDXL's levels, at a small width."""
    with torch.device("meta"):
        unet = UNet2DConditionModel(
            block_out_channels=(32, 32, 32),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=80,
        )
    names = LayerNames([("unet", path) for path in paths_of(unet)], unet)
    for original, path in {
        "input_blocks_3_0_op": "down_blocks.0.downsamplers.0.conv",
        "input_blocks_4_1_proj_in": "down_blocks.1.attentions.0.proj_in",
        "input_blocks_8_0_emb_layers_1": "down_blocks.2.resnets.1.time_emb_proj",
        "output_blocks_2_2_conv": "up_blocks.0.upsamplers.0.conv",
        "output_blocks_8_0_skip_connection": "up_blocks.2.resnets.2.conv_shortcut",
        "label_emb_0_2": "add_embedding.linear_2",
    }.items():
        assert names.find(f"lora_unet_{original}") == ("unet", path)
    assert names.find("lora_unet_input_blocks_1_1_proj_in") is None


@pytest.mark.parametrize(
    ("name", "network", "path"),
    [
        ("lora_unet_middle_block_1_proj_in", "unet", "mid_block.attentions.0.proj_in"),
        ("lora_unet_time_embed_2", "unet", "time_embedding.linear_2"),
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", "text_encoder", "encoder.layers.0.mlp.fc1"),
        ("lora_te2_text_model_encoder_layers_0_mlp_fc1", "text_encoder_2", "encoder.layers.0.mlp.fc1"),
        ("text_encoder_2.text_model.encoder.layers.1.mlp.fc2", "text_encoder_2", "encoder.layers.1.mlp.fc2"),
    ],
)
def test_a_lora_for_one_layer_changes_that_layer_alone(model, tmp_path, name, network, path):
    networks = {"unet": model.pipe.unet, "text_encoder": model.pipe.text_encoder}
    networks["text_encoder_2"] = copy.deepcopy(model.pipe.text_encoder)
    outputs, inputs, *_ = networks[network].get_submodule(path).weight.shape
    tensors = {f"{name}.lora_down.weight": noise(2, inputs), f"{name}.lora_up.weight": noise(outputs, 2)}
    save_file(tensors | {"bundle_emb.ink.string_to_param.*": noise(1, 32)}, tmp_path / "one.safetensors")
    Model(SimpleNamespace(**networks)).set_loras([tmp_path / "one.safetensors"])
    changed = [
        (key, at) for key in networks for at, m in networks[key].named_modules() if hasattr(m, "lora_A")
    ]
    assert changed == [(network, path)]
