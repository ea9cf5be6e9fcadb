"""Why PyTorch cannot use an NVIDIA card that is there, and what would mend it."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

_TORCH = "2.13.0"  # the tested release. From 2.15 on there is no CUDA 12.6 build
_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_NO_DEVICES = 6  # nvidia-smi's exit status


class _Build(NamedTuple):
    """One of PyTorch's wheels."""

    tag: str
    driver: int
    capabilities: range  # as in sm_86

    @property
    def command(self) -> str:
        index = f"https://download.pytorch.org/whl/{self.tag}"
        return f"pip install torch=={_TORCH}+{self.tag} --extra-index-url {index}"


_BUILDS = (
    _Build("cu130", _OLDEST_DRIVER[13], range(75, 130)),
    _Build("cu126", _OLDEST_DRIVER[12], range(50, 100)),
)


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
    builds = [build for build in _BUILDS if not capability or capability in build.capabilities]
    if not builds:
        return "No build of PyTorch that sdfast knows supports that card."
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
