"""A real two-node Ray cluster with S3, in a network namespace that has only loopback.

Ray listens on every interface and asks cloud metadata addresses, so it is started nowhere else.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.servers import KEYS, seaweedfs

ADDRESS = "127.0.0.2:6379"
STORE = "s3://work/prefix"
_UNSHARE = ["unshare", "-n", "unshare", "-pf", "--kill-child", "--mount-proc"]


def can_isolate() -> bool:
    """Whether this process may make a network namespace."""
    with contextlib.suppress(FileNotFoundError):
        return not subprocess.run([*_UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True).returncode
    return False


def isolated(module: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    """Run a module in a new namespace. Every process in it ends when the module does."""
    command = [*_UNSHARE, sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=900)


def loopback_only() -> None:
    """Bring up a new namespace's loopback, and refuse to go on anywhere else."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("This is started only in a namespace that has nothing but loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def two_nodes(hidden: Path, caches: Path) -> Iterator[None]:
    """Each node has one CPU, one GPU in name only, and its own cache, and sees an empty folder in the place of
    `hidden`.
    """
    import boto3

    loopback_only()
    with TemporaryDirectory() as home, seaweedfs(Path(home)) as endpoint:
        os.environ.update(KEYS, HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0", AWS_ENDPOINT_URL=endpoint)
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - by default, any other busy process starves them
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray refuses a GPU in name only while all are hidden.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        boto3.client("s3").create_bucket(Bucket="work")
        subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)
        roles = {"127.0.0.2": "--head --port=6379 --include-dashboard=false", "127.0.0.3": f"--address={ADDRESS}"}
        for node, role in roles.items():
            start = (
                f"ray start {role} --node-ip-address={node} --num-cpus=1 --num-gpus=1 --object-store-memory=100000000"
            )
            command = ["unshare", "-m", "sh", "-c", f"mount -t tmpfs none {shlex.quote(str(hidden))} && {start}"]
            environment = os.environ | {"TVEC_CACHE": str(caches / node)}
            subprocess.run(command, check=True, cwd=home, env=environment, stdout=subprocess.DEVNULL)
        yield
