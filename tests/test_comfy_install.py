"""The command that installs the nodes. pip is a stand-in, and ComfyUI an empty folder."""

import subprocess
import sys
import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest

import sdfast
from comfyui import install


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "custom_nodes").mkdir()
    state = SimpleNamespace(pip=[], status=0, folder=tmp_path / "custom_nodes" / "sdfast")

    def pip(arguments):
        state.pip = arguments
        return SimpleNamespace(returncode=state.status)

    monkeypatch.setattr(install, "subprocess", SimpleNamespace(run=pip))
    monkeypatch.setattr(sys, "argv", ["install.py", str(tmp_path)])
    return state


def test_pip_keeps_comfyuis_versions_and_brings_no_model_library(command):
    install.main()
    assert {f"{name}=={metadata.version(name)}" for name in ("torch", "numpy", "transformers")} < {
        *command.pip
    }
    assert not any(name in " ".join(command.pip[1:]) for name in ("gradio", "diffusers", "peft", "sdfast"))


def test_the_package_has_sdfasts_version_and_its_needs():
    root, package = (
        tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (install.ROOT, install.PACKAGE)
    )
    assert package["project"]["version"] == sdfast.__version__
    assert set(package["project"]["dependencies"]) < set(root["project"]["dependencies"])


def test_the_copy_has_every_module_that_the_nodes_import_and_the_kernels(command):
    import grimp

    install.main()
    graph = grimp.build_graph("sdfast", cache_dir=None)
    for module in graph.find_upstream_modules("sdfast.comfyui", as_package=True):
        path = command.folder.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__init__.py").exists(), module
    script = "from sdfast.backends.cuda import sources; print(sources.resource('kernels', 'cuda'))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=command.folder, text=True).strip()
    assert found == str(command.folder / "sdfast" / "data" / "kernels" / "cuda")
    assert (command.folder / "sdfast" / "data" / "configs" / "tiles").is_dir()


def test_an_update_replaces_the_old_files_unless_pip_fails(command):
    install.main()
    (stale := command.folder / "sdfast" / "stale.py").touch()
    command.status = 1
    with pytest.raises(SystemExit, match="pip could not"):
        install.main()
    assert stale.exists()
    command.status = 0
    install.main()
    assert not stale.exists() and (command.folder / "requirements.txt").exists()
    assert [each.name for each in command.folder.parent.parent.iterdir()] == ["custom_nodes"]


def test_another_folder_of_that_name_is_left_alone(command):
    command.folder.mkdir()
    (work := command.folder / "notes.txt").touch()
    with pytest.raises(SystemExit, match="in the way"):
        install.main()
    assert work.exists() and not command.pip


def test_a_folder_that_is_not_comfyuis_is_named(command):
    command.folder.parent.rmdir()
    with pytest.raises(SystemExit, match="no custom_nodes"):
        install.main()
