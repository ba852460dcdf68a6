"""Two TensorFlow workers. Their servers listen on every interface, whatever TF_CONFIG says, so
they get a network of their own that has only loopback. As a script: tf_cluster.py SCRIPT ARG..."""

import fcntl
import json
import os
import runpy
import socket
import struct
import subprocess
import sys

import pytest

_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
_SET_FLAGS, _UP = 0x8914, 1


def workers_of(script, *arguments):
    """For `run_all`. It ends with 0 only if both do, or with "death" if either does."""
    if subprocess.run(["sh", "-c", " ".join([*_OWN_NETWORK, "true"])]).returncode:
        pytest.skip("TensorFlow's servers bind every interface, and no network can be unshared")
    return [([*_OWN_NETWORK, sys.executable, __file__, str(script), *arguments], {})]


def two_replicas():
    """The strategy of two workers, or without TF_CONFIG of two devices in this process."""
    import tensorflow as tf

    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def main():
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    cluster = {"chief": ["127.0.0.1:2000"], "worker": ["127.0.0.1:2001"]}
    import tensorflow  # noqa: F401  # once for both, because it takes longer than the rest

    workers = []
    for job in cluster:
        workers.append(os.fork())
        if not workers[-1]:
            config = {"cluster": cluster, "task": {"type": job, "index": 0}}
            os.environ["TF_CONFIG"], sys.argv = json.dumps(config), sys.argv[1:]
            runpy.run_path(sys.argv[0], run_name="__main__")
            return
    codes = [os.waitpid(worker, 0)[1] for worker in workers]
    print("the workers ended with", codes)
    sys.exit(int(all(codes) if "death" in sys.argv else any(codes)))


if __name__ == "__main__":
    main()
