"""The line between the first node's command and the others', on the port after torchrun's."""

import ipaddress
import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from accum_bench.errors import InputError
from accum_bench.process.rendezvous import Rendezvous

_GREETING = b"accum-bench node"
_GREETING_S = 10


class NodeLostError(Exception):
    pass


@dataclass(frozen=True)
class Nodes:
    """The first node has a connection to each of the others, and they have one to it."""

    rendezvous: Rendezvous
    is_first: bool
    address: str
    connections: list[Connection]

    @property
    def count(self) -> int:
        return self.rendezvous.nnodes

    @property
    def interface(self) -> str | None:
        cards = psutil.net_if_addrs().items()
        return next((name for name, own in cards for e in own if e.address == self.address), None)

    def send(self, message: Any) -> None:
        with self._noticing_loss():
            for connection in self.connections:
                connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> list[Any]:
        """One message from each connection."""
        with self._noticing_loss():
            return [json.loads(connection.recv_bytes()) for connection in self.connections]

    def has_news(self) -> bool:
        return any(connection.poll() for connection in self.connections)

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            who = "Another node" if self.is_first else "The first node"
            raise NodeLostError(f"{who} has ended or cannot be reached; see its output.") from None


@contextmanager
def joining(rendezvous: Rendezvous, timeout: float, say: Callable[[str], None]) -> Iterator[Nodes]:
    if rendezvous.nnodes == 1:
        yield Nodes(rendezvous, True, "127.0.0.1", [])
        return
    host, port = rendezvous.endpoint
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        if listener := _listen(rendezvous, host, port + 1):
            say(f"Waiting for the other nodes on port {port + 1}")
            stack.enter_context(listener)
            lines = _accept(listener, rendezvous.nnodes - 1, deadline)
        else:
            say(f"Joining the first node at {host}, port {port + 1}")
            lines = [_connect(host, port + 1, deadline)]
        address = lines[0].getsockname()[0]
        connections = [stack.enter_context(_as_connection(line)) for line in lines]
        yield Nodes(rendezvous, listener is not None, address, connections)


def _listen(rendezvous: Rendezvous, host: str, port: int) -> socket.socket | None:
    """Without --node-rank, the first node is the one that has the endpoint's address."""
    if rendezvous.node_rank:
        return None
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise InputError(f"Cannot find the first node's address {host}: {error}") from error
    try:
        if rendezvous.node_rank is None:
            socket.create_server(address[:2], family=family).close()
        # A machine's own name often leads to a loopback address, which others cannot reach.
        interface = str(address[0]) if _means_this_machine_only(host) else ""
        return socket.create_server((interface, port), family=family)
    except OSError as error:
        if rendezvous.node_rank is None:
            return None
        raise InputError(f"Cannot listen for the other nodes on port {port}: {error}") from error


def _means_this_machine_only(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _accept(listener: socket.socket, others: int, deadline: float) -> list[socket.socket]:
    lines: list[socket.socket] = []
    while len(lines) < others:
        if not wait([listener], deadline - time.monotonic()):
            raise NodeLostError(f"Only {len(lines) + 1} of {others + 1} nodes came in time.")
        line = listener.accept()[0]
        line.settimeout(_GREETING_S)
        with suppress(OSError):
            if line.recv(len(_GREETING)) == _GREETING:
                lines.append(line)
                continue
        line.close()
    return lines


def _connect(host: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            line = socket.create_connection((host, port), _GREETING_S)
            line.sendall(_GREETING)
            return line
        except socket.gaierror as error:
            raise InputError(f"Cannot find the first node's address {host}: {error}") from error
        except OSError as error:
            if time.monotonic() > deadline:
                raise NodeLostError(f"The first node did not answer in time: {error}") from error
            time.sleep(0.5)


def _as_connection(line: socket.socket) -> Connection:
    line.settimeout(None)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a node may vanish without a word
    if hasattr(socket, "TCP_KEEPIDLE"):
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return Connection(line.detach())
