"""Starts ComfyUI's server, and posts workflows to it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx

_NUMBERS = count()


class Workflow(dict):
    def add(self, kind, **inputs):
        """Returns the node's first output."""
        self[name := str(len(self) + 1)] = {"class_type": kind, "inputs": inputs}
        return [name, 0]


def output(node, index):
    return [node[0], index]


class Server:
    def __init__(self, url, log, process):
        self.url, self._log, self._process = url, log, process
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=120)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, outcome):
        deadline = time.monotonic() + 300
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.ConnectError):
                if found := outcome():
                    return found
            time.sleep(0.1)
        raise AssertionError(self.log[-4000:])

    def post(self, workflow):
        answer = self.http.post("/prompt", json={"prompt": workflow}).json()
        assert "prompt_id" in answer and not answer["node_errors"], answer
        return answer["prompt_id"]

    def result(self, prompt):
        return self.wait_for(lambda: self.http.get(f"/history/{prompt}").json().get(prompt))

    def run(self, workflow):
        result = self.result(self.post(workflow))
        assert result["status"]["status_str"] == "success", self.log[-4000:]
        return result["outputs"]

    def report(self, workflow=()):
        """What the helper nodes have seen since the last one. The `workflow` keeps its nodes in the cache."""
        asking = Workflow(workflow)
        name, _ = asking.add("Report", number=next(_NUMBERS))
        return self.run(asking)[name]["report"][0]


@contextmanager
def serving(checkout, files, flags=("--cpu",), **variables):
    shutil.copy(Path(__file__).with_name("helper_nodes.py"), files / "custom_nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "main.py", *flags, "--port", str(port), "--base-directory", str(files)]
    command += [
        "--disable-api-nodes",
        "--database-url",
        "sqlite:///:memory:",
        "--preview-method",
        "latent2rgb",
    ]
    backend = "torch" if "--cpu" in flags else ""
    environment = os.environ | {"SDFAST_COMFYUI_BACKEND": backend, "SDFAST_COMFYUI": ""} | variables
    log = files / f"{port}.log"
    with log.open("w") as stream:
        process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=stream, stderr=stream)
    try:
        server = Server(f"http://127.0.0.1:{port}", log, process)
        server.wait_for(lambda: server.http.get("/queue").is_success)
        server.report()
        yield server
    finally:
        process.kill()
        process.wait()
