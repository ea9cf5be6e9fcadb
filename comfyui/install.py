"""Installs or updates sdfast's nodes. Run it with the Python that runs ComfyUI:

    python comfyui/install.py path/to/ComfyUI

The folder that it makes in custom_nodes is complete in itself, and is what ComfyUI's registry takes.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "comfyui" / "package"
_UNTOUCHED = ("torch", "transformers", "numpy")
# The part of sdfast that the nodes import, and the files that it reads.
_MODULES = ("__init__.py", "errors.py", "memory.py", "precision.py", "resources.py")
_PACKAGES = (
    "backends",
    "comfyui",
    "networks",
    "readers/__init__.py",
    "readers/comfy.py",
    "readers/support.py",
)
_DATA = ("kernels/cuda", "configs/kernels", "configs/tiles")


def requirements() -> list[str]:
    import tomllib  # here, so that an older Python gets as far as being told so

    return tomllib.loads((PACKAGE / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]


def copy_package(folder: Path) -> None:
    """To a folder that is not there yet."""
    places = {name: PACKAGE / name for name in ("__init__.py", "pyproject.toml", "example_workflows")}
    places |= {f"sdfast/{name}": ROOT / "sdfast" / name for name in (*_MODULES, *_PACKAGES)}
    places |= {f"sdfast/data/{name}": ROOT / name for name in _DATA}
    places |= {"LICENSE": ROOT / "LICENSE", "README.md": ROOT / "docs" / "comfyui.md"}
    for name, source in places.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, folder / name)
    (folder / "requirements.txt").write_text("\n".join([*requirements(), ""]), "utf-8")


def install_requirements() -> None:
    """pip is asked for the versions that ComfyUI has, so it fails before it would change or break one."""
    try:
        kept = [f"{name}=={metadata.version(name)}" for name in _UNTOUCHED]
    except metadata.PackageNotFoundError as missing:
        sys.exit(f"{sys.executable} has no {missing.name}: run this with the Python that runs ComfyUI.")
    if subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *requirements(), *kept]).returncode:
        sys.exit(f"pip could not install the nodes' requirements beside {', '.join(kept)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("comfyui", type=Path, help="the folder that holds custom_nodes")
    nodes = parser.parse_args().comfyui.expanduser().resolve() / "custom_nodes"
    folder = nodes / "sdfast"
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("The nodes need a ComfyUI that runs on Python 3.11 or later.")
    if not nodes.is_dir():
        sys.exit(f"{nodes.parent} has no custom_nodes folder: is it ComfyUI's?")
    if folder.exists() and not (folder / "sdfast" / "data").is_dir():
        sys.exit(f"{folder} is in the way, and was not made by this command. Move it out of custom_nodes.")
    install_requirements()
    with tempfile.TemporaryDirectory(dir=nodes.parent) as scratch:  # so that a failure leaves the old nodes
        copy_package(Path(scratch, "new"))
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(folder)
    print(f"Installed in {folder}. Restart ComfyUI.")


if __name__ == "__main__":
    main()
