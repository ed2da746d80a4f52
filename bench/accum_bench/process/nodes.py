"""Messages between the first node's command and the others'.

They go through a store of torch's on the first node, on the port after torchrun's.
"""

import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from unittest import mock

import psutil

from accum_bench.errors import InputError, first_line
from accum_bench.process.rendezvous import Rendezvous

_POLL_S = 0.1
_HEARTBEAT_S = 1
_SILENCE_S = 60  # a store does not tell when a client is gone
_FAREWELL_S = 10


class NodeLostError(Exception):
    pass


@dataclass
class _Channel:
    """Numbered keys that carry one node's messages to another, in order."""

    sender: int
    receiver: int
    position: int = 0

    def key(self) -> str:
        return f"message/{self.sender}/{self.receiver}/{self.position}"


@dataclass
class Nodes:
    """The first node, number 0, talks with each of the others, and they talk only with it."""

    rendezvous: Rendezvous
    number: int = 0
    address: str = "127.0.0.1"
    store: Any = None
    _heartbeats: dict[int, tuple[int, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        partners = range(1, self.count) if self.is_first else [0]
        self._outgoing = [_Channel(self.number, each) for each in partners]
        self._incoming = [_Channel(each, self.number) for each in partners]

    @property
    def count(self) -> int:
        return self.rendezvous.nnodes

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def interfaces(self) -> list[str]:
        cards = psutil.net_if_addrs().items()
        return [name for name, own in cards for each in own if each.address == self.address]

    def send(self, message: Any) -> None:
        with self._noticing_loss():
            for channel in self._outgoing:
                self.store.set(channel.key(), json.dumps(message))
                channel.position += 1

    def receive(self) -> list[Any]:
        """One message from each node that this one talks with."""
        with self._noticing_loss():
            return [self._next_of(channel) for channel in self._incoming]

    def has_news(self) -> bool:
        """Whether `receive` has something from some node: a message, or that it is lost."""
        with suppress(NodeLostError), self._noticing_loss():
            return any(map(self._has_message, self._incoming))
        return True

    def wait_until_gone(self) -> None:
        """The store ends with the first node's command, so that one leaves last."""
        deadline = time.monotonic() + _FAREWELL_S
        for channel in self._incoming:
            while not self._is_gone(channel.sender) and time.monotonic() < deadline:
                time.sleep(_POLL_S)

    def _next_of(self, channel: _Channel) -> Any:
        while not self._has_message(channel):
            time.sleep(_POLL_S)
        message = json.loads(self.store.get(channel.key()))
        channel.position += 1
        return message

    def _has_message(self, channel: _Channel) -> bool:
        is_gone = self._is_gone(channel.sender)  # first, so that its last message is still read
        if self.store.check([channel.key()]):
            return True
        if is_gone:
            raise self._loss()
        return False

    def _is_gone(self, node: int) -> bool:
        beats, now = self.store.add(f"heartbeats/{node}", 0), time.monotonic()
        if node not in self._heartbeats or self._heartbeats[node][0] != beats:
            self._heartbeats[node] = beats, now
        return self.store.check([f"left/{node}"]) or now - self._heartbeats[node][1] > _SILENCE_S

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:  # torch's DistError is one
            raise self._loss() from None

    def _loss(self) -> NodeLostError:
        who = "Another node" if self.is_first else "The first node"
        return NodeLostError(f"{who} has ended or cannot be reached; see its output.")


@contextmanager
def joining(rendezvous: Rendezvous, timeout: float, say: Callable[[str], None]) -> Iterator[Nodes]:
    if rendezvous.nnodes == 1:
        yield Nodes(rendezvous)
        return
    host, port = rendezvous.endpoint
    if listener := _listen(rendezvous, host, port + 1):
        say(f"Waiting for the other nodes on port {port + 1}")
        nodes = _as_the_first(rendezvous, listener, timeout)
    else:
        say(f"Joining the first node at {host}, port {port + 1}")
        nodes = _as_another(rendezvous, host, port + 1, timeout)
    with _present(nodes):
        yield nodes


def _as_the_first(rendezvous: Rendezvous, listener: socket.socket, timeout: float) -> Nodes:
    from torch.distributed import TCPStore

    host, port = listener.getsockname()[:2]
    store = TCPStore(
        "localhost" if ipaddress.ip_address(host).is_unspecified else host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),  # or it would listen on every interface
    )
    deadline = time.monotonic() + timeout
    while (present := 1 + store.add("joined", 0)) < rendezvous.nnodes:
        if time.monotonic() > deadline:
            raise NodeLostError(f"Only {present} of {rendezvous.nnodes} nodes came in time.")
        time.sleep(_POLL_S)
    return Nodes(rendezvous, 0, _address_towards(store.get("address").decode()), store)


def _as_another(rendezvous: Rendezvous, host: str, port: int, timeout: float) -> Nodes:
    # Read once, as torch loads. Its store would print a stack trace when the first node is lost.
    with mock.patch.dict(os.environ, {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}):
        from torch.distributed import TCPStore

    # Waits here, since the store would print a stack trace for each try and ignore Ctrl-C.
    deadline = time.monotonic() + timeout
    while True:
        try:
            with socket.create_connection((host, port), _FAREWELL_S) as connection:
                address, first = connection.getsockname()[0], connection.getpeername()[0]
            store = TCPStore(first, port, timeout=timedelta(seconds=timeout))
            store.set("address", address)
            number = store.add("joined", 1)
            break
        except socket.gaierror as error:
            raise InputError(f"Cannot find the first node's address {host}: {error}") from error
        except (OSError, RuntimeError) as error:
            if time.monotonic() > deadline:
                message = f"The first node did not answer in time: {first_line(error)}"
                raise NodeLostError(message) from error
            time.sleep(0.5)
    if number >= rendezvous.nnodes:
        raise InputError(f"The first node has its {rendezvous.nnodes} nodes already (--nnodes).")
    return Nodes(rendezvous, number, address, store)


@contextmanager
def _present(nodes: Nodes) -> Iterator[None]:
    has_left = threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):
            while not has_left.wait(_HEARTBEAT_S):
                nodes.store.add(f"heartbeats/{nodes.number}", 1)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_left.set()
        thread.join(_FAREWELL_S)
        with suppress(RuntimeError):
            nodes.store.set(f"left/{nodes.number}", "")
            if nodes.is_first:
                nodes.wait_until_gone()


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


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
