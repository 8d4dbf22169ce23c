"""Hosts made of network namespaces, each with a /dev/shm of its own, on a switch that leads nowhere else.

Nothing is changed in the machine's own network. A namespace lives for as long as the process that holds it.
"""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import psutil

from support.ranks import _dumps

SWITCH_ADDRESS = "10.77.0.254"
_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18


def why_not():
    """The reason for which hosts can't be made here, or None."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return "needs ip, unshare and nsenter"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "needs the right to make namespaces"
    return None


class Namespace:
    def __init__(self):
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        self.path = f"/proc/{self.pid}/ns/net"
        while os.readlink(self.path) == os.readlink("/proc/self/ns/net"):
            time.sleep(0.005)
        self.prefix = ["nsenter", f"--net={self.path}"]
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self):
        self._holder.communicate()


class Host:
    def __init__(self, switch, number, memory):
        self.address = f"10.77.0.{number + 1}"
        self.memory = memory
        self.network = Namespace()
        self._switch = switch
        self._port = f"port{number}"
        self._processes = []
        memory.mkdir()
        switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.network.pid}",
            f"link set {self._port} master switch up",
        )
        self.network.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def start(self, function, *arguments, log, environment=()):
        """Runs a function on this host, in a process that is forked from the server of the `ranks` fixture."""
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": "eth0", **dict(environment)}
        place = (self.network.path, str(self.memory), variables, str(log))
        process = multiprocessing.get_context("forkserver").Process(
            target=_enter, args=(*place, _dumps((function, arguments)))
        )
        process.start()
        self._processes.append(process)
        return process

    def processes(self):
        """Everything that was started here, and that still runs."""
        found = []
        for process in filter(lambda each: each.is_alive(), self._processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                found += [*parent.children(recursive=True), parent]
        return found

    def kill(self):
        for process in self._processes:  # A launcher that has been stopped starts no more workers.
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGSTOP)
        victims = self.processes()
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        while self._processes:
            self._processes.pop().join()
        while any(map(_is_running, victims)):
            time.sleep(0.01)

    def wipe(self):
        """The host is lost, and another one with an empty memory takes its place."""
        self.kill()
        shutil.rmtree(self.memory)
        self.memory.mkdir()

    def unplug(self):
        """To the others it is as if the power had failed: nothing answers, not even to refuse."""
        self._switch.ip(f"link set {self._port} nomaster")

    def block_high_ports(self):
        """As a firewall would, drops what comes in without a word, unless it is to or from a port like the store's."""
        ports = "32768-60999"
        self.network.ip(
            "rule add pref 20 lookup local",
            "rule delete pref 0",
            f"rule add pref 10 iif eth0 sport {ports} dport {ports} blackhole",
        )

    def plug_in(self):
        self._switch.ip(f"link set {self._port} master switch")


@contextlib.contextmanager
def network(count):
    """Yields the switch's `Namespace`, where servers can listen on `SWITCH_ADDRESS`, and that many hosts."""
    with contextlib.ExitStack() as stack:
        memory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm", prefix="hosts-")))
        switch = stack.enter_context(contextlib.closing(Namespace()))
        switch.ip("link add switch type bridge", f"address add {SWITCH_ADDRESS}/24 dev switch", "link set switch up")
        hosts = []
        for number in range(count):
            hosts.append(Host(switch, number, memory / str(number)))
            stack.callback(hosts[-1].network.close)
            stack.callback(hosts[-1].kill)
        yield switch, hosts


def torchrun(script, arguments, order, host, per_host, port):
    """The real launcher, for one of the hosts in `order`. It forks its workers, so that they needn't import torch."""
    from torch.distributed import run

    words = [f"--nnodes={len(order)}", f"--nproc-per-node={per_host}", f"--node-rank={order.index(host)}"]
    words += [f"--master-addr={order[0]}", f"--master-port={port}", f"--local-addr={host}"]
    run.main([*words, "--start-method=fork", "--run-path", str(script), *map(str, arguments)])


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _enter(network, memory, environment, log, call):
    libc = ctypes.CDLL(None, use_errno=True)

    def checked(result):
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    with open(network) as namespace:
        checked(libc.setns(namespace.fileno(), _CLONE_NEWNET))
    checked(libc.unshare(_CLONE_NEWNS))
    checked(libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))
    checked(libc.mount(memory.encode(), b"/dev/shm", None, _MS_BIND, None))
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    multiprocessing.set_start_method(None, force=True)
    function, arguments = cloudpickle.loads(call)
    function(*arguments)
