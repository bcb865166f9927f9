"""A real Slurm on loopback, from Debian's munge, slurmctld, slurmd and slurm-client."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from simulator_client.bench.harness.redis_servers import free_port
from support.processes import wait_for

CONF = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
{nodes}
PartitionName=main Nodes={main} Default=YES State=UP
PartitionName=other Nodes={other} State=UP
"""


@contextmanager
def slurm_cluster(nodes, outside_main):
    """Start a slurmd for each name and its settings, and yield its clients' variables."""
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("it needs root, and Debian's munge, slurmctld, slurmd and slurm-client")
    with ExitStack() as stack:
        # pytest's own folders have paths too long for a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        conf = folder / "slurm.conf"
        environment = os.environ | {"SLURM_CONF": str(conf)}

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.terminate)

        def states():
            command = ["sinfo", "--Node", "--noheader", "--format=%T"]
            return subprocess.run(command, env=environment, capture_output=True).stdout.split()

        host = socket.gethostname().partition(".")[0]
        lines = (
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} "
            f"RealMemory=1000 {settings}"
            for name, settings in nodes.items()
        )
        partitions = {"main": ",".join(nodes.keys() - {outside_main}), "other": outside_main}
        conf.write_text(
            CONF.format(
                host=host, port=free_port(), folder=folder, nodes="\n".join(lines), **partitions
            )
        )
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, "munged")
        start("slurmctld", "-D")
        for name in nodes:
            start("slurmd", "-D", "-N", name)
        wait_for(lambda: states() == [b"idle"] * len(nodes), "Slurm's nodes", 60)
        # Snakemake's job step drops SLURM_CONF, without which srun would search the DNS.
        (folder / "srun").write_text(
            f'#!/bin/sh\nSLURM_CONF={conf} exec {shutil.which("srun")} "$@"'
        )
        (folder / "srun").chmod(0o755)
        yield {"SLURM_CONF": conf, "PATH": f"{folder}:{os.environ['PATH']}"}
