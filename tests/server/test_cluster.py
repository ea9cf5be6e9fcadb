"""Replicas on Ray Serve. Each Ray here is sdfast's private one, which stays on loopback."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import generations, live, opened, png, waiting_for

from sdfast.resources import resource

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

PATIENT = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}  # for a busy machine
SERVE_RUN = """
import signal, subprocess, sys
from sdfast.server.cluster.private import private_ray

signal.signal(signal.SIGTERM, signal.default_int_handler)
with private_ray():
    import ray
    address = ray.get_runtime_context().gcs_address
    subprocess.run([sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", sys.argv[1],
                    "--address", address, "--non-blocking"], check=True)
    signal.pause()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def eventually(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.5)


@contextmanager
def running(arguments, url, **environment):
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | environment) as process:
        try:
            eventually(lambda: process.poll() is not None or httpx.get(f"{url}health").is_success)
            assert process.poll() is None
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def listening_addresses(server):
    connections = [each for process in [server, *server.children(True)] for each in process.net_connections()]
    addresses = {ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == "LISTEN"}
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def by_replica(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}metrics", timeout=30).text)
    return sorted(each.value for family in families for each in family.samples if each.name == name)


@pytest.fixture(scope="module")
def cluster(web_config):
    url = f"http://127.0.0.1:{(port := free_port())}/"
    flags = f"--model other --device cpu --replicas 2 --port {port}".split()
    with running(["-m", "sdfast", "serve", "--config", str(web_config), *flags], url) as server:
        eventually(lambda: by_replica(url, "sdfast_replicas") == [2])
        yield url, server


def test_every_port_is_on_loopback(cluster):
    addresses = listening_addresses(cluster[1])
    assert addresses and all(address.is_loopback for address in addresses)


def test_errors_statuses_and_cancelling_cross_the_cluster(cluster):
    url = cluster[0]
    assert generations(url, loras=["absent"]).json()["error"]["fields"] == ["loras"]
    with waiting_for(url, "Generating", steps=100, count=12, size=256):
        assert by_replica(url, "sdfast_jobs_running") == [0, 1]
    eventually(lambda: by_replica(url, "sdfast_jobs_running") == [0, 0], 60)
    assert sum(by_replica(url, "sdfast_batch_size_sum")) == 0


def test_a_request_goes_to_the_replica_that_has_its_model(cluster):
    url = cluster[0]
    for _ in range(8):
        png(url, model="mini", size=32, steps=1)
        time.sleep(0.5)  # for the news to reach the router
    assert by_replica(url, "sdfast_models_loaded") == [1, 2]


def test_when_a_replica_is_killed_every_request_gets_its_picture_or_a_503_that_a_retry_mends(cluster):
    def visit(number):
        if number == 24:
            victim.kill()
        while (response := generations(url, seed=number % 8)).status_code == 503 and statuses[503] < 50:
            statuses[503] += 1
            time.sleep(int(response.headers["retry-after"]))
        return np.array(opened(response.raise_for_status().json()["data"][0]["b64_json"]), int)

    (url, server), statuses = cluster, Counter()
    victim, _ = (each for each in server.children(True) if "ServeReplica" in " ".join(each.cmdline()))
    alone = [np.array(opened(png(url, seed=seed)), int) for seed in range(8)]
    with ThreadPoolExecutor(12) as pool:
        pictures = list(pool.map(visit, range(64)))
    assert all(np.abs(picture - alone[number % 8]).max() <= 1 for number, picture in enumerate(pictures))
    assert statuses[503]


def test_serve_run_takes_the_config(tmp_path):
    url, key = f"http://127.0.0.1:{(port := free_port())}/", {"Authorization": "Bearer key"}
    text = resource("configs", "ray-serve.yaml").read_text("utf-8")
    text = text.replace("7860", str(port)).replace("model: sd15", "model: mini\n      device: cpu")
    (config := tmp_path / "serve.yaml").write_text(text)
    with running(["-c", SERVE_RUN, str(config)], url, SDFAST_API_KEY="key", **PATIENT) as server:
        assert generations(url).status_code == 401
        order = {"model": "mini", "size": 32}
        reply = httpx.post(f"{url}v1/images/generations", json=order, headers=key, timeout=60).json()
        assert (reply["size"], reply["preset"]) == ("32x32", "live")
        with live(url, additional_headers=key) as visitor:
            visitor.send(**order)
            assert opened(visitor.outcome()["files"][0]).size == (32, 32)
        assert all(address.is_loopback for address in listening_addresses(server))
