"""Which kernel serves which call, on a mock card."""

from types import SimpleNamespace

import pytest
import torch
from cases import Maker
from diffusers import UNet2DConditionModel

from sdfast.backends.cuda import CudaBackend
from sdfast.backends.weights import Linear
from sdfast.blocks.networks import UNet
from sdfast.blocks.packing import Packer

new = Maker("meta", torch.float16, torch.float16)


def test_the_shipped_table_covers_the_full_size_encoder_with_no_layer_norm_left(mock):
    mock.properties = SimpleNamespace(name="H100", multi_processor_count=132, major=9, minor=0)
    with torch.device("meta"):
        model = UNet2DConditionModel(cross_attention_dim=768).half().requires_grad_(False)
    backend = CudaBackend(torch.device("meta"))
    unet = UNet(model, Packer(backend))
    unet.encode(unet.condition(new(1, 1280), new(2, 77, 768)), new(1, 64, 64, 4))
    assert len(backend.routes()) > 50 and not mock.race.called
    assert not [key for key in backend.routes() if key.startswith("layer_norm")]


@pytest.mark.parametrize(
    ("ours", "vendor", "expected"),
    [
        (9, 8, {"linear 256 64>64 sums": "gemm_sm80", "linear 256 64>64 normalise": "vendor (faster)"}),
        (7, 8, {"linear 256 64>64 sums": "gemm_sm80", "linear 256 64>64 normalise": "gemm_sm80"}),
        (11, 8, {"linear 256 64>64 sums": "vendor (faster)", "linear 256 64>64 normalise": None}),
    ],
)
def test_a_layer_norm_is_fused_only_behind_our_kernel(mock, ours, vendor, expected):
    mock.race.side_effect = lambda call, runners, turn: [ours] * (len(runners) - 1) + [vendor]
    backend = CudaBackend(torch.device("meta"))
    x = backend.linear(new(256, 64), Linear(new(64, 64), feeds_layer_norm=True))
    backend.linear(x, Linear(new(64, 64)).after(new.norm(64)))
    routes = backend.routes()
    assert {key: routes.get(key) for key in expected} == expected
    assert ("layer_norm 256 64" in routes) == (ours > vendor)
