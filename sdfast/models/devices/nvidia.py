"""Why PyTorch cannot use an NVIDIA card that is there, and what would mend it."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import torch

_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_BINDINGS = {12: ">=12.9.8,<13", 13: ">=13.5,<14"}  # cuda-bindings must be of the same major version
# Turing without tensor cores: the GTX 16 series, and the workstation, laptop and mining cards on its chips.
_BROKEN_FP16 = re.compile(r"\b(GTX 16\d\d|T\d{3,4}|MX ?[45]50|CMP 30HX)\b")
_NO_DEVICES = 6  # nvidia-smi's exit status


class _Build(NamedTuple):
    """One of PyTorch's wheels."""

    release: str
    tag: str
    cuda: int  # the major version
    capabilities: range  # as in sm_86
    pythons: range  # minor versions

    @property
    def driver(self) -> int:
        return _OLDEST_DRIVER[self.cuda]

    @property
    def command(self) -> str:
        packages = f'torch=={self.release}+{self.tag} "cuda-bindings{_BINDINGS[self.cuda]}"'
        return f"pip install {packages} --extra-index-url https://download.pytorch.org/whl/{self.tag}"


_BUILDS = (
    _Build("2.13.0", "cu130", 13, range(75, 130), range(11, 15)),
    _Build("2.13.0", "cu126", 12, range(50, 100), range(11, 15)),
    _Build("2.15.0", "cu132", 13, range(75, 130), range(15, 100)),  # from 2.15 on there is no cu126
)


def has_broken_fp16(device: torch.device) -> bool:
    """On these cards, convolutions in fp16 give NaN, and so a black picture."""
    nvidia = device.type == "cuda" and torch.version.cuda
    return bool(nvidia and _BROKEN_FP16.search(torch.cuda.get_device_name(device)))


def why_unusable(index: int = 0) -> str | None:
    """The cause and the cure. None if the card works, if there is none, or if the user has hidden it."""
    if torch.cuda.is_available():
        return _why_unsupported(index) if torch.version.cuda and index < torch.cuda.device_count() else None
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return None
    try:
        name, _, version = _ask_driver("name,driver_version").rpartition(", ")
        driver = int(version.partition(".")[0])
    except subprocess.CalledProcessError as error:
        if error.returncode == _NO_DEVICES:
            return None
        said = (error.stdout.strip() or f"status {error.returncode}").splitlines()[0]
        return f"NVIDIA's driver does not answer ({said}). Restart the computer, or reinstall the driver."
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None

    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} has no CUDA, so it cannot use the {name}. {_cure(driver)}"
    if driver < _driver_needed():
        need = f"PyTorch's CUDA {torch.version.cuda} needs {_driver_needed()} or later"
        return f"The {name} has driver {version}, and {need}. {_cure(driver)}"
    return (
        f"PyTorch cannot open the {name}, though driver {version} suits it. Check CUDA_VISIBLE_DEVICES and a "
        "container's access to the card, or restart the computer."
    )


def _why_unsupported(index: int) -> str | None:
    """PyTorch counts a card that it holds no code for, and then fails at the first operation."""
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on every later card.
    if not targets or any(
        int(target) <= capability and (kind == "compute" or int(target) // 10 == major)
        for kind, target in targets
    ):
        return None
    driver = _driver_needed()  # or a later one, since CUDA has started
    card = f"{torch.cuda.get_device_name(index)} (sm_{capability})"
    return f"PyTorch {torch.__version__} does not support the {card}. {_cure(driver, capability)}"


def _driver_needed() -> int:
    return _OLDEST_DRIVER.get(int(str(torch.version.cuda).partition(".")[0]), max(_OLDEST_DRIVER.values()))


def _cure(driver: int, capability: int | None = None) -> str:
    capability = capability or _ask_capability()
    for_card = [build for build in _BUILDS if not capability or capability in build.capabilities]
    if not for_card:
        return "No build of PyTorch that sdfast knows supports that card."
    builds = [build for build in for_card if sys.version_info[1] in build.pythons]
    if not builds:
        newest = max(build.pythons[-1] for build in for_card)
        return f"The builds that support it end at Python 3.{newest}: install sdfast under that version."
    if ready := [build for build in builds if build.driver <= driver]:
        return f"In sdfast's environment, run: {ready[0].command}"
    return (
        f"Make sure that NVIDIA's driver is {builds[0].driver} or later. "
        f"Then, in sdfast's environment, run: {builds[0].command}"
    )


def _ask_capability() -> int | None:
    try:
        return int(_ask_driver("compute_cap").replace(".", ""))
    except (OSError, ValueError, subprocess.SubprocessError):  # old drivers lack this field
        return None


def _ask_driver(fields: str) -> str:
    """The first card's line from nvidia-smi, which comes with the driver on Linux and on Windows."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    return answer.stdout.strip().partition("\n")[0]
