"""A real Slurm cluster in its own namespaces, with all of its state in one temporary directory.

The nodes are slurmd processes on loopback. Their CPUs and GPUs are only declared.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

# slurmd calls setgroups, which a user namespace forbids, so the cluster needs root.
UNSHARE_COMMAND = "unshare --net --uts --mount --pid --fork --kill-child --mount-proc"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
NODES = ("cpu1", "cpu2", "odd", "gpu1")
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskProlog={root}/prolog.sh
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
JobCompType=jobcomp/filetxt
JobCompLoc={root}/jobs.log
GresTypes=gpu
NodeName=DEFAULT Sockets=1 ThreadsPerCore=1
NodeName=cpu1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CoresPerSocket=2
NodeName=cpu2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CoresPerSocket=2
NodeName=odd NodeHostname=localhost NodeAddr=127.0.0.1 Port=17003 CoresPerSocket=2 Weight=2
NodeName=gpu1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17004 CoresPerSocket=4 Gres=gpu:fake:2
PartitionName=cpu Nodes=cpu[1-2] MaxTime=60 Default=YES
PartitionName=mixed Nodes=cpu1,odd MaxTime=60
PartitionName=closed Nodes=cpu1 State=DOWN
PartitionName=gpu Nodes=gpu1 MaxTime=60
"""
# The node `odd` has a variable that changes a run's key.
PROLOG = '#!/bin/sh\n[ "$SLURMD_NODENAME" != odd ] || echo export OMP_SCHEDULE=static\n'
# The nodes see an empty directory in place of `unshared`.
STARTUP = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, getaddrinfo resolves nothing for Slurm
hostname localhost
mount -t tmpfs none unshared
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \\
  --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
for node in "$@"; do slurmd -D -N "$node" & done
touch started
wait
"""


def wait_until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.1)
    return value


class SlurmCluster:
    def __init__(self, root, process_id):
        self.root, self._process_id = root, process_id

    def start(self, *command, cwd=None, **variables):
        """Start `command` in the cluster's network, as on a login node."""
        enter = ["nsenter", f"--target={self._process_id}", "--net", "--uts"]
        enter += ["env", "--default-signal=INT"]  # a shell's background jobs ignore it
        return subprocess.Popen(
            [*enter, *map(str, command)],
            cwd=cwd or self.root,
            env=_build_environment(self.root) | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, exit_code=0, **options):
        """Return the output of `command`, which must exit with `exit_code`."""
        return finish_process(self.start(*command, **options), exit_code)

    def list_jobs(self, columns="%i", *filters):
        return self.run("squeue", "--array", "--noheader", f"--format={columns}", *filters).split()

    def list_ended_jobs(self):
        """Return the fields of each job that has ended, oldest first."""
        lines = (self.root / "jobs.log").read_text().splitlines()
        return [dict(f.split("=", 1) for f in line.split() if "=" in f) for line in lines]


def finish_process(process, exit_code=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == exit_code, output
    return output


@contextmanager
def start_slurm_cluster():
    pytest.importorskip("submitit")
    for program in ("slurmctld", "slurmd", "munged", "sbatch", "nsenter"):
        if not shutil.which(program, path=PATH):
            pytest.skip(f"needs {program}: apt-get install slurmctld slurmd slurm-client munge")
    if subprocess.run(f"{UNSHARE_COMMAND} ip link", shell=True, capture_output=True).returncode:
        pytest.skip("needs root, `unshare` and `ip`, to keep Slurm off the network")
    with tempfile.TemporaryDirectory() as name:  # short, since it holds sockets
        root = Path(name)
        _write_configuration(root)
        with (root / "daemons.log").open("w") as log:
            process = subprocess.Popen(
                [*UNSHARE_COMMAND.split(), "bash", "-c", STARTUP, "bash", *NODES],
                cwd=root,
                env=_build_environment(root),
                stdout=log,
                stderr=log,
            )
        try:
            wait_until((root / "started").exists, timeout_s=30)
            cluster = SlurmCluster(root, process.pid)
            states = ("sinfo", "--noheader", "--Node", "--format=%T")
            wait_until(lambda: set(cluster.run(*states).split()) == {"idle"}, timeout_s=60)
            yield cluster
        finally:
            # The namespace's first process takes all others with it, and `unshare` waits for it.
            for child in psutil.Process(process.pid).children():
                child.kill()
            process.wait()
            print((root / "daemons.log").read_text()[-3000:])


def _write_configuration(root):
    for name in ("state", "unshared", *(f"spool-{node}" for node in NODES)):
        (root / name).mkdir()
    for name, content, mode in [
        ("jobs.log", "", 0o644),
        ("slurm.conf", CONFIGURATION.format(root=root), 0o644),
        ("gres.conf", f"NodeName=gpu1 Name=gpu Type=fake File={root}/device[0-1]\n", 0o644),
        ("device0", "", 0o644),
        ("device1", "", 0o644),
        ("prolog.sh", PROLOG, 0o755),
        ("munge.key", os.urandom(64).hex(), 0o600),
    ]:
        (root / name).write_text(content)
        (root / name).chmod(mode)


def _build_environment(root):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
    return variables | {
        "PATH": PATH,
        "SLURM_CONF": str(root / "slurm.conf"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
