"""The same workflows on a GPU: on the kernels, in graphs, and beside ComfyUI's own handling of memory."""

import pytest
from comfyui_server import serving
from workflows import SUPPORTED, freeu, hooks, mixed_controlnets, pag, pictures

pytestmark = pytest.mark.gpu

LEFT_TO_COMFYUI = [freeu, pag, hooks]
FLAGS = {"defaults": [], "other-allocator": ["--disable-cuda-malloc"]}


@pytest.fixture(scope="module", params=FLAGS)
def server(checkout, files, request):
    with serving(checkout, files, FLAGS[request.param]) as server:
        yield server


@pytest.mark.parametrize("build", [*SUPPORTED, mixed_controlnets, *LEFT_TO_COMFYUI])
def test_the_kernels_give_comfyuis_picture(server, tmp_path, build):
    logged = len(server.log)
    (reference, picture), _ = pictures(server, tmp_path, build, [None, "exact"])
    decibels = -10 * (picture - reference).square().mean().log10()
    print(f"{build.__name__}: {decibels:.1f} dB")
    # Rounding leaves 42 dB or more, and a missing weak LoRA or ControlNet 34 or less.
    assert 38 < decibels < 90  # identical pictures would mean that ComfyUI's code drew both
    assert ("runs on ComfyUI's code" in server.log[logged:]) == (build in LEFT_TO_COMFYUI)
