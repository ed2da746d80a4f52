"""Each node is a thread here. tests/bench/run/test_own_work.py runs two real ones."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from accum_bench.process import nodes
from accum_bench.process.nodes import NodeLostError, joining
from accum_bench.process.rendezvous import Rendezvous
from tests.support.ports import two_free_ports

pytestmark = pytest.mark.timeout(60)


def on_nodes(work, present, nnodes=None, backend=None, timeout=20):
    port = two_free_ports()

    def node(rank):
        given = Rendezvous(
            nnodes or present, None if backend else rank, "127.0.0.1", port, rdzv_backend=backend
        )
        with joining(given, timeout, print) as own:
            return work(own)

    with ThreadPoolExecutor(present) as pool:
        return [pool.submit(node, rank) for rank in range(present)]


@pytest.mark.parametrize("backend", [None, "c10d"])
def test_messages_arrive_in_order_also_from_a_node_that_has_left(backend):
    def work(own):
        own.send(["first", own.number])
        own.send("second")
        return own.number, own.receive(), own.receive()

    assert sorted(each.result() for each in on_nodes(work, 3, backend=backend)) == [
        (0, [["first", 1], ["first", 2]], ["second", "second"]),
        (1, [["first", 0]], ["second"]),
        (2, [["first", 0]], ["second"]),
    ]


@pytest.mark.parametrize(("leaves", "who"), [(0, "The first node"), (1, "Another node")])
def test_a_node_that_leaves_is_missed(leaves, who):
    done = on_nodes(lambda own: own.number == leaves or own.receive(), 2)
    with pytest.raises(NodeLostError, match=who):
        done[1 - leaves].result()


def test_a_node_that_falls_silent_is_missed(monkeypatch):
    monkeypatch.setattr(nodes, "_SILENCE_S", 0.3)
    monkeypatch.setattr(nodes, "_present", lambda _: ExitStack())  # no heartbeat and no farewell
    with pytest.raises(NodeLostError, match="Another node"):
        on_nodes(lambda own: own.is_first and own.receive(), 2)[0].result()


def test_too_few_nodes():
    with pytest.raises(NodeLostError, match="Only 1 of 3 nodes"):
        on_nodes(print, 1, nnodes=3, timeout=0.2)[0].result()
