"""A real S3 server on loopback, which rclone serves from a folder."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

SECRET = "never-to-be-shown"


class S3Server:
    """Each folder in ``root`` is a bucket. `start` may be called again after `stop`."""

    def __init__(self, root):
        self.root, self._process = Path(root), None
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self._port = free.getsockname()[1]
        #: With these, a client uses this server, and looks for no cloud.
        self.variables = {
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @staticmethod
    def is_installed():
        return shutil.which("rclone") is not None

    def bucket(self, name):
        import fsspec

        fsspec.filesystem("s3").mkdir(name)
        return f"s3://{name}"

    def start(self):
        self.root.mkdir(parents=True, exist_ok=True)
        address, keys = f"127.0.0.1:{self._port}", f"test,{SECRET}"
        command = ["rclone", "serve", "s3", "--config", os.devnull, "--addr", address]
        command += ["--auth-key", keys, str(self.root)]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.02)
        raise RuntimeError("rclone has not started")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        """Start the server, and point this process and its children at it."""
        import fsspec

        self.start()
        self._before = {name: os.environ.get(name) for name in self.variables}
        os.environ.update(self.variables)
        fsspec.config.conf["s3"] = {"endpoint_url": self.variables["FSSPEC_S3_ENDPOINT_URL"]}
        return self

    def __exit__(self, *details):
        import fsspec

        self.stop()
        del fsspec.config.conf["s3"]
        for name, value in self._before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
