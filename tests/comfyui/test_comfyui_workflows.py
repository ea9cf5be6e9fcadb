"""ComfyUI's server on the CPU draws each workflow with and without our nodes."""

import json

import pytest
import torch
from comfyui_server import Workflow, serving
from workflows import SUPPORTED, Side, freeu, hooks, mixed_controlnets, pag, pictures, scribble


def assert_alike(picture, reference):
    assert reference.std() > 0.05
    torch.testing.assert_close(picture, reference, rtol=0, atol=2e-4)


@pytest.fixture(scope="module")
def server(checkout, files):
    with serving(checkout, files) as server:
        yield server


@pytest.mark.parametrize("build", SUPPORTED)
def test_our_networks_give_comfyuis_picture(server, tmp_path, build):
    (reference, picture), calls = pictures(server, tmp_path, build, [None, "exact"])
    assert_alike(picture, reference)
    assert calls["our unet"] and calls["our decode"]
    for network in ("unet", "control", "encode"):  # so ComfyUI's code ran for its own side alone
        assert calls[f"our {network}"] == calls[f"their {network}"]
    assert calls["our decode"] >= calls["their decode"]  # ours takes a batch in turn


@pytest.mark.parametrize(
    ("build", "ours", "reason"),
    [
        (freeu, {"unet": 0, "control": 3}, "a node patches its output_block_patch"),
        (pag, {"unet": 3, "control": 6}, "a node patches its attn1"),
        (hooks, {"unet": 0}, "its conditioning has hooks"),
    ],
)
def test_other_patches_are_left_to_comfyui_with_one_reason(server, tmp_path, build, ours, reason):
    (reference, picture), calls = pictures(server, tmp_path, build, [None, "exact"])
    assert_alike(picture, reference)
    assert {network: calls[f"our {network}"] for network in ours} == ours
    assert server.log.count(f"the UNet runs on ComfyUI's code, because {reason}") == 1


def test_comfyuis_controlnet_between_two_of_ours(server, tmp_path):
    (reference, picture), calls = pictures(server, tmp_path, mixed_controlnets, [None, "exact"])
    assert_alike(picture, reference)
    assert (calls["our control"], calls["their control"], calls["our unet"]) == (6, 9 + 3, 3)


def test_fast_precision_rounds_more(server, tmp_path):
    (exact, fast), _ = pictures(server, tmp_path, scribble, ["exact", "fast"])
    assert 1e-3 < (fast - exact).abs().mean() < 0.05


def test_cancel_stops_a_run_and_the_next_is_right(server, tmp_path):
    workflow = Workflow()
    side = Side(workflow, 0, "exact")
    workflow.add("PreviewImage", images=side.draw(side.model(), side.steer(side.control()), steps=9999))
    prompt = server.post(workflow)
    server.wait_for(lambda: "2/9999" in server.log or "3/9999" in server.log)
    server.http.post("/interrupt")
    assert "execution_interrupted" in dict(server.result(prompt)["status"]["messages"])
    assert server.report()["calls"].keys() == {"our unet", "our control"}
    (reference, picture), calls = pictures(server, tmp_path, scribble, [None, "exact"])
    assert_alike(picture, reference)
    assert calls["our unet"] == 3


def test_the_installed_package_ran_without_diffusers_or_gradio(server, files):
    report = server.report()
    assert report["home"].startswith(str(files / "custom_nodes"))
    assert not {"diffusers", "gradio", "peft"} & set(report["modules"])


def test_the_switch_accelerates_a_workflow_without_our_nodes(server, checkout, files, tmp_path):
    def build(side):
        side._seed = 0
        model, conds = side.lora(side.model(), "ink", 0.6), side.steer(side.control(), end=0.5)
        latent = side.add("VAEEncode", pixels=side.image(), vae=side.vae)
        return side.draw(model, side.steer(side.control("depth"), conds), latent, denoise=0.9)

    (reference,), theirs = pictures(server, tmp_path, build, [None])
    with serving(checkout, files, SDFAST_COMFYUI=" Exact") as switched:
        for nodes in (None, "exact"):
            (picture,), ours = pictures(switched, tmp_path, build, [nodes])
            assert_alike(picture, reference)
            assert ours == {name.replace("their", "our"): calls for name, calls in theirs.items()}
        assert "ComfyUI's code" not in switched.log


def test_the_example_workflow_fits_the_servers_nodes(server, files):
    example = json.loads((files / "custom_nodes/sdfast/example_workflows/scribble.json").read_text())
    known = server.http.get("/object_info").json()
    assert {name for name in known if name.startswith("Sdfast")} < {node["type"] for node in example["nodes"]}
    for node in example["nodes"]:
        required = known[node["type"]]["input"]["required"]
        assert all(required[each["name"]][0] == each["type"] for each in node["inputs"])
        assert [each["type"] for each in node["outputs"]] == known[node["type"]]["output"][
            : len(node["outputs"])
        ]
        assert len(node["inputs"]) + len(node["widgets_values"]) >= len(required)
