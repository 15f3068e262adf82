"""A real Ray cluster on loopback, which asks no other host anything. Also used by a benchmark."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The second makes every Ray process take 127.0.0.1 for its address without looking for a route.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ENVIRONMENT |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# `ray start`, allowed to join a cluster all the same, and without the API server, which asks
# cloud metadata services even with usage statistics off.
_RAY = """
from ray._private import node, ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
node.Node.start_api_server = lambda *_, **__: None
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def ray_cluster(cpus=(1, 1)):
    """The address of a cluster with a node for each of `cpus`."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        with contextlib.ExitStack() as nodes:
            for number, count in enumerate(cpus):
                role = [f"--address={address}"] if number else head
                log = Path(folder, f"{number}.log")
                try:
                    nodes.enter_context(_node(role, count, log))
                except AssertionError:  # On a very busy machine, Ray's own start-up can time out.
                    nodes.enter_context(_node(role, count, log))
            yield address


@contextlib.contextmanager
def _node(role, cpus, log):
    command = [sys.executable, "-u", "-c", _RAY, "start", "--block", *role, f"--num-cpus={cpus}"]
    command += ["--node-ip-address=127.0.0.1", f"--object-store-memory={100 << 20}"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    with log.open("w") as out:
        process = subprocess.Popen(
            command, env=os.environ | ENVIRONMENT, stdout=out, stderr=out, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
