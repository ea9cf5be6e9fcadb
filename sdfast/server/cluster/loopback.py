"""Keeps a replica on loopback when the rest of its Ray is."""

import ray
from ray.serve._private import replica

from sdfast.server.access import is_loopback


def stay_on_loopback() -> None:
    """Call in a deployment's constructor, after which Ray Serve opens a port for calls from other replicas.

    It opens that on every address, and has no setting for it, so this reaches into a private module.
    """
    if is_loopback(ray.util.get_node_ip_address()):
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, "localhost:0")
