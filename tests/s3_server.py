"""A real S3 server on loopback: SeaweedFS. `python tests/s3_server.py` installs it.

A test module imports both fixtures, and asks for `s3`:

    from s3_server import s3, s3_server  # noqa: F401
"""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from support import missing_tool

from tokenmill.core import remote
from tokenmill.core.errors import StorageError
from tokenmill.core.retries import retried

PREFIX = Path.home() / ".cache" / "tokenmill-tests" / "seaweedfs"
WEED = PREFIX / "bin" / "weed"
KEY, SECRET = "MADEUPACCESSKEY", "made-up-secret-of-the-tests"


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    """The S3 gateway is a process of its own, so that it stops and comes back in a moment."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._ports = free_ports(8)
        self._storage = self._gateway = None
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports[6]}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self._ports[6]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(self.folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "none"),
            "TOKENMILL_CACHE": str(self.folder / "cache"),
            "no_proxy": "127.0.0.1",
        }

    def _weed(self, port, *arguments):
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(
                [WEED, f"-logdir={self.folder}", *arguments, "-ip.bind=127.0.0.1"],
                cwd=self.folder,
                # One volume at a time: the master holds back any second one for 15 s.
                env={"HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 90
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                return process
            time.sleep(0.05)
        process.kill()
        process.wait()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def start(self):
        ports = self._ports
        if self._storage is None:
            (self.folder / "data").mkdir(parents=True)
            user = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
            user["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
            (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
            self._storage = self._weed(
                ports[5],
                *("server", "-dir=data", "-ip=127.0.0.1", "-master.telemetry=false", "-filer"),
                *("-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=100"),
                *("-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
                *(f"-master.port={ports[0]}", f"-master.port.grpc={ports[1]}"),
                *(f"-volume.port={ports[2]}", f"-volume.port.grpc={ports[3]}"),
                *(f"-filer.port={ports[4]}", f"-filer.port.grpc={ports[5]}"),
            )
        if self._gateway is None:
            self._gateway = self._weed(
                ports[6],
                *("s3", f"-filer=127.0.0.1:{ports[4]}.{ports[5]}", "-config=s3.json"),
                *(f"-port={ports[6]}", f"-port.grpc={ports[7]}", "-port.iceberg=0"),
                "-localSocket=s3.sock",
            )

    def stop(self):
        """Stop answering. The objects are there again after `start`."""
        if self._gateway:
            self._gateway.kill()
            self._gateway.wait()
            self._gateway = None

    def touch(self, paths):
        """Make empty objects, several times faster than through S3."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._ports[4])) as filer:
            for path in paths:
                filer.request("PUT", f"/buckets/{path}", b"")
                filer.getresponse().read()

    def url(self):
        """A new, empty folder."""
        return f"s3://bucket/{uuid.uuid4().hex[:8]}"

    @contextlib.contextmanager
    def running(self):
        """Run, with this process and its children pointed at the server."""
        with pytest.MonkeyPatch.context() as patch:
            for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
                patch.delenv(name, raising=False)
            for name, value in self.environment.items():
                patch.setenv(name, value)
            try:
                self.start()
                fs, bucket = remote.filesystem("s3://bucket")
                with contextlib.suppress(StorageError):  # The write below tells.
                    retried("s3://bucket", lambda: fs.makedirs(bucket, exist_ok=True))
                remote.write("s3://bucket/ready", b"yes")
                yield self
            finally:
                self.stop()
                if self._storage:
                    self._storage.kill()
                    self._storage.wait()
                for port in self._ports:  # SeaweedFS has no setting for where these go.
                    for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                        leftover.unlink()


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    if not WEED.exists():
        missing_tool("SeaweedFS")
    with S3Server(tmp_path_factory.mktemp("s3")).running() as server:
        yield server
    shutil.rmtree(server.folder)


@pytest.fixture
def s3(s3_server):
    """The URL of an empty folder on the module's server."""
    s3_server.start()
    return s3_server.url()


if __name__ == "__main__" and not WEED.exists():
    if not shutil.which("micromamba"):
        sys.exit(f"Install micromamba, or put SeaweedFS's program at {WEED}")
    command = ["micromamba", "create", "--quiet", "--yes", "--override-channels"]
    subprocess.run([*command, "-c", "conda-forge", "-p", PREFIX, "seaweedfs=4.18"], check=True)
