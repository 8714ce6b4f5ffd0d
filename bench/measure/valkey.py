"""A real Valkey on loopback: one server, or a cluster."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .sites import scratch

HOST = "127.0.0.1"
START_SECONDS = 30


@dataclass
class Valkey:
    ports: list[int]
    pids: list[int]

    @property
    def url(self) -> str:
        return f"redis://{HOST}:{self.ports[0]}"

    def kill(self) -> None:
        """By pid, so that a forked process can do it."""
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)

    def total(self, field: str) -> int:
        """A field of INFO, summed over the servers."""
        lines = (line.partition(":") for port in self.ports for line in _ask(port, "info").splitlines())
        return sum(int(value) for name, _, value in lines if name == field)


def _ask(port: int, *words: str) -> str:
    command = ["valkey-cli", "-h", HOST, "-p", str(port), *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS).stdout


def _await(port: int, question: str, answer: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while answer not in _ask(port, *question.split()):
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Valkey did not answer {question!r} with {answer!r}: {log.read_text()[-1000:]}"
            )
        time.sleep(0.05)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def valkey(max_bytes: int, servers: int) -> Iterator[Valkey]:
    """`max_bytes` is divided among the servers."""
    ports = _free_ports(2 * servers)
    tier = Valkey(ports[:servers], [])
    with scratch() as work, ExitStack() as running:
        log = work / "log"
        log.touch()
        for port, bus_port in zip(tier.ports, ports[servers:], strict=True):
            flags = f"--bind {HOST} --port {port} --maxmemory {max_bytes // servers}"
            flags += " --maxmemory-policy allkeys-lru"
            if servers > 1:
                flags += f" --cluster-enabled yes --cluster-port {bus_port} --cluster-config-file {port}.conf"
            command = ["valkey-server", "--save", "", "--logfile", str(log), *flags.split()]
            server = running.enter_context(subprocess.Popen(command, cwd=work))
            running.callback(server.kill)
            tier.pids.append(server.pid)
            _await(port, "ping", "PONG", log)
        if servers > 1:
            addresses = (f"{HOST}:{port}" for port in tier.ports)
            _ask(tier.ports[0], "--cluster", "create", *addresses, "--cluster-yes")
            for port in tier.ports:
                _await(port, "cluster info", "cluster_state:ok", log)
        yield tier
