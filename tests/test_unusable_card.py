"""An NVIDIA card that PyTorch cannot use, as a stand-in nvidia-smi and a patched PyTorch describe it."""

import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from sdfast import Engine, Request, SdfastError
from sdfast.cli.main import app
from sdfast.models.devices import choice as devices
from sdfast.models.devices import nvidia
from sdfast.models.devices.choice import choose_device, choose_dtype, device_notices

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")

CU126, CU130, CU132 = (
    f'run: pip install torch=={release}+{tag} "cuda-bindings{bindings}" '
    f"--extra-index-url https://download.pytorch.org/whl/{tag}"
    for release, tag, bindings in [
        ("2.13.0", "cu126", ">=12.9.8,<13"),
        ("2.13.0", "cu130", ">=13.5,<14"),
        ("2.15.0", "cu132", ">=13.5,<14"),
    ]
)
CUDA_13_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what nvidia-smi does, and PyTorch's CUDA version. PyTorch sees no GPU."""

    def set_up(script=None, cuda=None, python=(3, 11)):
        monkeypatch.setattr(nvidia, "sys", SimpleNamespace(version_info=python))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        if script:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    devices._announce.cache_clear()
    return set_up


def card(name, driver, capability=None):
    answer = f"echo {capability}" if capability else "echo 'not a valid field to query.'; exit 2"
    return (
        f'case "$1" in *compute_cap) {answer};; *) echo "{name}, {driver}"; echo "Another, {driver}";; esac'
    )


def count_a_card(monkeypatch, capability, targets):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)


def assert_explained(capsys, cause, cure):
    device = choose_device(None)
    (notice,) = device_notices(device)
    assert device.type == "cpu" and cause in notice and notice.endswith(cure)
    choose_device(None)
    assert capsys.readouterr().err == f"note: {notice}\n"
    with pytest.raises(SdfastError) as refusal:
        choose_device("cuda")
    assert notice.endswith(str(refusal.value))
    assert device_notices(choose_device("cpu")) == []


@pytest.mark.parametrize(
    ("script", "cuda", "cause", "cure"),
    [
        (card("RTX 4070", "581.29", 8.9), None, "has no CUDA, so it cannot use the RTX 4070", CU130),
        (card("RTX 4070", "560.94", 8.9), None, "has no CUDA", CU126),
        (card("GTX 1080", "581.29", 6.1), None, "has no CUDA", CU126),
        (
            card("RTX 3060", "535.183.01", 8.6),
            "13.0",
            "driver 535.183.01, and PyTorch's CUDA 13.0 needs 580",
            CU126,
        ),
        (card("RTX 5080", "570.86.16", 12.0), "13.0", "driver is 580 or later. Then", CU130),
        (card("RTX 2060", "470.57.02"), "12.6", "driver is 580 or later. Then", CU130),
        (card("GTX 780", "470.57.02", 3.5), "13.0", "GTX 780", "supports that card."),
        (card("RTX 4070", "581.29", 8.9), "13.0", "cannot open the RTX 4070", "restart the computer."),
        (
            "echo 'Driver/library version mismatch'; exit 18",
            "13.0",
            "version mismatch",
            "reinstall the driver.",
        ),
    ],
)
def test_a_card_that_pytorch_does_not_see(machine, capsys, script, cuda, cause, cure):
    machine(script, cuda)
    assert_explained(capsys, cause, cure)


@pytest.mark.parametrize(
    ("script", "cause", "cure"),
    [
        (card("RTX 4070", "581.29", 8.9), "has no CUDA", CU132),
        (card("RTX 4070", "560.94", 8.9), "driver is 580 or later. Then", CU132),
        (card("GTX 1080", "581.29", 6.1), "end at Python 3.14", "under that version."),
    ],
)
def test_the_cure_has_a_wheel_for_python_3_15(machine, capsys, script, cause, cure):
    machine(script, python=(3, 15))
    assert_explained(capsys, cause, cure)


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        ("GeForce GTX 1650 with Max-Q Design, GeForce GTX 1660 SUPER, GeForce GTX 1630", torch.float32),
        ("T600 Laptop GPU, T1000 8GB, Quadro T2000, GeForce MX450, CMP 30HX", torch.float32),
        ("Tesla T4, T4G, GeForce GTX 1060 6GB, GeForce RTX 2060, RTX A2000, H100 PCIe", torch.float16),
    ],
)
def test_cards_whose_fp16_gives_black_pictures_default_to_fp32(machine, monkeypatch, names, dtype):
    machine(cuda="13.0")
    for name in names.split(", "):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, name=name: f"NVIDIA {name}")
        assert choose_dtype(None, torch.device("cuda")) == dtype, name
        assert choose_dtype("fp16", torch.device("cuda")) == torch.float16


@pytest.mark.parametrize(
    ("capability", "cuda", "targets", "cure"),
    [
        ((6, 1), "13.0", CUDA_13_TARGETS, CU126),
        ((7, 0), "13.0", CUDA_13_TARGETS, CU126),
        ((12, 0), "12.6", ["sm_50", "sm_86", "sm_90"], CU130),
    ],
)
def test_a_card_that_the_wheel_holds_no_code_for(
    machine, monkeypatch, capsys, capability, cuda, targets, cure
):
    machine(cuda=cuda)
    count_a_card(monkeypatch, capability, targets)
    assert_explained(capsys, "does not support the card (sm_{}{})".format(*capability), cure)


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 1), (13, 0)])
def test_a_supported_card_is_used_without_a_word(machine, monkeypatch, capsys, capability):
    machine(cuda="13.0")
    count_a_card(monkeypatch, capability, CUDA_13_TARGETS)
    device = choose_device(None)
    assert device.type == "cuda" and not device_notices(device) and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "visible"),
    [
        (None, "0"),
        ("echo 'No devices were found'; exit 6", "0"),
        ("echo", "0"),
        (card("RTX 4070", "581.29", 8.9), ""),
        (card("RTX 4070", "581.29", 8.9), "-1"),
    ],
)
def test_no_card_or_a_hidden_one_is_no_fault(machine, monkeypatch, capsys, script, visible):
    machine(script)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    device = choose_device(None)
    assert device.type == "cpu" and not device_notices(device) and not capsys.readouterr().err


@pytest.mark.parametrize("line", ["generate in.png -o out.png", "batch . -o out --prompt a", "doctor"])
def test_commands_say_so_before_any_download(machine, hub, scribble, tmp_path, monkeypatch, line):
    machine(card("RTX 4070", "581.29", 8.9))
    monkeypatch.chdir(tmp_path)
    scribble.save("in.png")
    said = CliRunner().invoke(app, f"{line} --model nobody/absent").stderr.splitlines()
    assert said[0].endswith(CU130) and said[-1].startswith("error:") and not hub.downloads


def test_every_picture_carries_the_notice_unless_the_cpu_was_asked_for(machine, scribble):
    machine(card("RTX 4070", "581.29", 8.9))
    request = Request(scribble=scribble, size=32, steps=1)
    (notice,) = Engine.load("mini").generate(request).notices
    assert notice.endswith(CU130)
    assert Engine.load("mini", device="cpu").generate(request).notices == []
