"""The reader of ComfyUI's tensor names, which needs no ComfyUI."""

import original_layout
import pytest
import torch

from sdfast.readers.comfy import block_names, denoiser_names, vae_names
from sdfast.readers.support import Unsupported


@pytest.fixture(scope="module", params=["make_pipe", "make_sdxl_pipe"])
def pipe(request):
    return request.getfixturevalue(request.param)()


def below(weights, prefix):
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def unet_of(pipe):
    return below(original_layout.checkpoint(pipe), "model.diffusion_model.")


def assert_same(names, original, expected):
    assert names.keys() == expected.keys()
    for ours, theirs in names.items():
        assert torch.equal(original[theirs].flatten(), expected[ours].flatten()), ours


def test_a_unets_tensors_get_diffusers_names_in_any_order(pipe):
    original = unet_of(pipe)
    assert_same(denoiser_names(sorted(original, reverse=True)), original, pipe.unet.state_dict())


def test_a_controlnets_tensors_get_diffusers_names(pipe):
    original = below(original_layout.controlnet(pipe), "control_model.")
    assert_same(denoiser_names(original), original, pipe.controlnet.state_dict())


def test_a_vaes_tensors_are_split_between_its_halves(pipe):
    original, whole = original_layout.vae(pipe), pipe.vae.state_dict()
    halves = [("encoder.", "quant_conv."), ("decoder.", "post_quant_conv.")]
    for names, (half, mix) in zip(vae_names(original), halves, strict=True):
        mixing = {name: each for name, each in whole.items() if name.startswith(mix)}
        assert_same(names, original, below(whole, half) | mixing)


def test_blocks_past_the_ninth_keep_their_place():
    marks = ["0.op.weight" if number % 3 == 0 else "0.in_layers.0.weight" for number in range(1, 12)]
    blocks = block_names(sorted(f"input_blocks.{n}.{mark}" for n, mark in enumerate(marks, 1)))
    assert list(blocks) == [f"input_blocks.{number}.0" for number in range(1, 12)]
    assert blocks["input_blocks.9.0"] == "down_blocks.2.downsamplers.0"
    assert blocks["input_blocks.11.0"] == "down_blocks.3.resnets.1"


def test_a_union_controlnets_joint_projection_gets_pytorchs_name():
    name = "transformer_layes.0.attn.in_proj.weight"
    assert denoiser_names([name, "task_embedding"]) == {
        "transformer_layes.0.attn.in_proj_weight": name,
        "task_embedding": "task_embedding",
    }


@pytest.mark.parametrize(
    "extra",
    [
        "middle_block.0.time_stack.in_layers.0.weight",
        "middle_block.1.transformer_blocks.0.ff_in.net.2.weight",
        "middle_block.1.proj_in.scale_weight",
        "middle_block.3.temporal_transformer.proj_in.weight",
        "label_emb.weight",
    ],
)
def test_a_tensor_that_no_network_would_read_is_refused(pipe, extra):
    with pytest.raises(Unsupported, match=extra.rpartition(".")[0]):
        denoiser_names([*unet_of(pipe), extra])


@pytest.mark.parametrize("extra", ["bn.running_mean", "decoder.up.0.attn.0.q.weight"])
def test_a_vae_with_further_layers_is_refused(pipe, extra):
    with pytest.raises(Unsupported, match=r"running_mean|attn\.0\.q"):
        vae_names([*original_layout.vae(pipe), extra])


def test_attention_is_not_moved_to_an_earlier_resnet():
    resnets = [f"input_blocks.{number}.0.in_layers.0.weight" for number in (1, 2)]
    with pytest.raises(Unsupported, match="later ResNets"):
        block_names([*resnets, "input_blocks.2.1.transformer_blocks.0.norm1.weight"])
