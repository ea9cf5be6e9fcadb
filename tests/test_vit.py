"""`accelerate` on transformers' Vision Transformer."""

import copy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import ViTConfig, ViTForImageClassification, ViTModel
from transformers.models.vit import modeling_vit
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

import sdfast

TRAINED = "google/vit-base-patch16-224"
EXAMPLES = Path(__file__).parents[1] / "assets" / "examples"
PIXELS = torch.randn(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["torch", "opencl"])
def backend(request):
    if request.param == "opencl":
        request.getfixturevalue("opencl")
    return request.param


def small(kind=ViTModel, **options):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 40}
    model = kind(ViTConfig(image_size=28, patch_size=7, **sizes, **options)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():  # the default zero biases and unit norms would hide faults
        parameter.normal_(std=0.3)
    return model


def forbid_stock_layers(monkeypatch):
    for kind in (modeling_vit.ViTPatchEmbeddings, modeling_vit.ViTAttention, modeling_vit.ViTMLP):
        monkeypatch.delattr(kind, "forward")


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def trained():
    """The model, its input and stock's logits."""
    try:
        model = ViTForImageClassification.from_pretrained(TRAINED, use_safetensors=True)
        processor = ViTImageProcessorPil.from_pretrained(TRAINED)
    except OSError:
        pytest.skip(f"{TRAINED} cannot be downloaded")
    images = [Image.open(EXAMPLES / f"{name}.png").convert("RGB") for name in ("teapot", "cat")]
    pixels = processor(images, return_tensors="pt").pixel_values
    with torch.no_grad():
        return model, pixels, model(pixels).logits


def test_trained_weights_give_stocks_top_five(trained, backend, monkeypatch):
    model, pixels, stock = trained
    forbid_stock_layers(monkeypatch)
    ours = sdfast.accelerate(model, backend=backend)(pixels).logits
    assert torch.equal(ours.topk(5).indices, stock.topk(5).indices)
    torch.testing.assert_close(ours, stock, atol=1e-3, rtol=0)
    assert model.config.id2label[ours[0].argmax().item()] == "teapot"


def test_fast_precision_keeps_the_top_class(trained):
    model, pixels, stock = trained
    ours = sdfast.accelerate(model, backend="torch", precision="fast")(pixels[:1]).logits[0]
    assert ours.argmax() == stock[0].argmax() and 1e-3 < (ours - stock[0]).norm() / stock[0].norm() < 0.15


@pytest.mark.gpu
def test_the_cuda_kernels_are_as_accurate_as_stock(monkeypatch):
    torch.manual_seed(0)
    model = ViTModel(ViTConfig(num_hidden_layers=2, initializer_range=0.04)).eval().half().cuda()
    pixels = torch.randn(3, 3, 224, 224, device="cuda").half()
    exact, stock = (each(pixels)[0] for each in (copy.deepcopy(model).double(), model))
    forbid_stock_layers(monkeypatch)
    ours = sdfast.accelerate(model, force=True)(pixels)[0]
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()


@pytest.mark.parametrize("config", [{}, {"qkv_bias": False, "hidden_act": "relu", "layer_norm_eps": 0.1}])
@pytest.mark.parametrize(
    "call",
    [
        {"pixel_values": PIXELS},
        {"pixel_values": PIXELS.double(), "return_dict": False, "output_attentions": False},
        {"pixel_values": PIXELS[..., :20, :27], "interpolate_pos_encoding": True},
    ],
    ids=["plain", "tuple", "another-size"],
)
def test_a_call_is_fused_and_matches_stock(backend, config, call, monkeypatch):
    model = small(**config)
    stock = model(**call)
    forbid_stock_layers(monkeypatch)
    ours = sdfast.accelerate(model, backend=backend)(**call)
    assert type(ours) is type(stock)
    assert_close(ours, stock)


def test_restore_gives_back_the_stock_bits():
    model = small(ViTForImageClassification)
    before = model(PIXELS).logits
    sdfast.accelerate(model)(PIXELS)
    assert torch.equal(sdfast.restore(model)(PIXELS).logits, before) and "forward" not in vars(model.vit)


def test_a_lora_takes_effect(monkeypatch):
    model = small(ViTForImageClassification)
    before = model(PIXELS).logits
    lora = LoraConfig(r=2, target_modules=["q_proj", "fc2"], init_lora_weights=False)
    model = get_peft_model(model, lora).eval()
    stock = model(PIXELS).logits
    forbid_stock_layers(monkeypatch)
    assert_close(sdfast.accelerate(model)(PIXELS).logits, stock)
    assert not torch.allclose(stock, before, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"output_hidden_states": True}, {"attention_mask": torch.arange(17).expand(2, -1) < 9}]
)
def test_what_is_not_covered_runs_on_stock_code_and_is_reported(options, caplog, monkeypatch):
    model = small()
    stock, plain = model(PIXELS, **options), model(PIXELS)
    assert_close(sdfast.accelerate(model)(PIXELS, **options), stock)
    assert f"ViTModel runs on stock code: the call passes {next(iter(options))}" in caplog.text
    forbid_stock_layers(monkeypatch)
    assert_close(model(PIXELS), plain)


def test_a_users_hook_still_runs():
    model, seen = sdfast.accelerate(small()), []
    model(PIXELS)
    model.layers[0].register_forward_hook(lambda *_: seen.append("hook"))
    model(PIXELS)
    assert seen == ["hook"]


def test_an_image_of_the_wrong_size_gets_stocks_error():
    with pytest.raises(ValueError, match="doesn't match model"):
        sdfast.accelerate(small())(PIXELS[..., :21, :21])
