"""Plays the tracker and every peer to this process's XGBoost, then hands its links to the sidecar.

The adapter listens on loopback, and talks only to sockets that this process holds.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

import xgboost as xgb

from .._boosting.training import Training
from .._core.errors import Error, Restart
from .._core.world import World
from . import wire
from .own_sockets import own_sockets, wrap
from .relays import Relays, relays_of

_PATIENCE_S = 60  # for a step of the handshake, which involves no other process
# Reknit has its own deadlines. XGBoost has no "never", and more would overflow poll's milliseconds.
_XGBOOST_TIMEOUT_S = 2_000_000


class Adapter:
    def __init__(self, world: World, sparse: bool) -> None:
        """If `sparse`, XGBoost keeps its ring and adds a tree. If not, it links all pairs anew."""
        self._world = world
        self._sparse = sparse
        self._sockets = contextlib.ExitStack()
        self._links: Future[dict[int, socket.socket]] = Future()  # by peer

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For this thread, as XGBoost's communicator is thread-local."""
        if self._world.size == 1:
            yield
            return
        with self._sockets:
            tracker = self._listen()
            server = threading.Thread(target=self._serve, args=[tracker], daemon=True)
            server.start()
            self._sockets.callback(server.join)
            self._sockets.callback(tracker.shutdown, socket.SHUT_RDWR)
            relays = relays_of(self._world)
            self._connect(tracker.getsockname()[1], relays)
            try:
                with relays.in_use():
                    yield
            except BaseException as error:
                ended = isinstance(error, xgb.core.XGBoostError) and relays.sidecar_hung_up()
                with contextlib.suppress(xgb.core.XGBoostError):
                    xgb.collective.finalize()
                if ended:
                    self._raise_reason()
                raise
            xgb.collective.finalize()

    @contextlib.contextmanager
    def setting_up(self, training: Training) -> Iterator[None]:
        """The sidecar keeps the traffic of the job's set-up. This keeps a later training's."""
        if self._world.size == 1 or not training.is_later:
            yield
            return
        relays = relays_of(self._world)
        if training.is_restored:
            with relays.replaying(training.record.setup_traffic):
                yield
        else:
            with relays.recording() as received:
                yield
            training.keep_setup_traffic({peer: b"".join(each) for peer, each in received.items()})
            self._world.barrier()  # a checkpoint follows, so no byte may be under way
        if relays.sidecar_hung_up():
            self._raise_reason()

    def _raise_reason(self) -> None:
        """XGBoost saw only a broken socket. Any call now tells why the sidecar reset it."""
        try:
            self._world.barrier()
        except (Error, Restart) as reason:
            raise reason from None

    def _connect(self, port: int, relays: Relays) -> None:
        try:
            xgb.collective.init(
                dmlc_communicator="rabit",
                dmlc_tracker_uri=wire.HOST,
                dmlc_tracker_port=port,
                dmlc_timeout=_XGBOOST_TIMEOUT_S,
            )
        except xgb.core.XGBoostError:
            if self._links.done():
                self._links.result()  # the cause, if the adapter saw it
            raise
        for peer, link in self._links.result().items():
            with link:
                relays.add(_await_far_end(link), peer)

    def _serve(self, tracker: socket.socket) -> None:
        while True:
            try:
                connection = _accept_own(tracker)
            except OSError:
                return  # it was shut down
            with connection:
                try:
                    self._answer(connection)
                except (wire.ProtocolError, OSError) as error:
                    print(f"reknit: XGBoost's tracker dropped a request: {error}", file=sys.stderr)

    def _answer(self, connection: socket.socket) -> None:
        request = wire.read_request(connection)
        if isinstance(request, wire.Report):
            line = request.text.encode(errors="replace").decode() + "\n"
            print(line, end="", file=sys.stderr if request.is_error else sys.stdout, flush=True)
        elif request is not None:
            if self._links.done():
                raise wire.ProtocolError("the worker has started already")
            with _borrowed_listener(request.port) as listener:
                try:
                    self._links.set_result(self._handshake(connection, request))
                except (wire.ProtocolError, OSError) as error:
                    self._links.set_exception(Error(f"the handshake with XGBoost failed: {error}"))
                    listener.shutdown(socket.SHUT_RDWR)  # it may be waiting there

    def _handshake(self, tracker: socket.socket, start: wire.Start) -> dict[int, socket.socket]:
        rank, size = self._world.rank, self._world.size
        with contextlib.ExitStack() as unused, self._listen() as peers:
            # XGBoost takes one connection here, and would exit on its word. Let it be a silent one.
            with _borrowed_listener(start.error_port):
                alarm = self._sockets.enter_context(_dial(start.error_port))
                self._sockets.callback(wire.write_int, alarm, wire.NO_ERROR)
                _await_far_end(alarm)

            def accept() -> socket.socket:
                return unused.enter_context(_accept_own(peers))

            def dial() -> socket.socket:
                return unused.enter_context(_dial(start.port))

            peers.settimeout(_PATIENCE_S)
            port = peers.getsockname()[1]
            previous = dial()
            wire.answer_start(tracker, rank, size, port)
            following = accept()
            _await_far_end(previous)
            ports = [start.port if peer == rank else port for peer in range(size)]
            wire.pass_addresses(previous, following, rank, ports)

            links, wanted = {}, set(range(size)) - {rank}
            if self._sparse:
                ring = [((rank + 1) % size, following), ((rank - 1) % size, previous)]
                links = dict(ring[::-1] if rank == 0 else ring)  # of two, the lower rank dialled
                wanted = wire.tree_peers(rank, size) - links.keys()
            for peer in sorted(peer for peer in wanted if peer > rank):
                links[peer] = accept()
                if wire.read_int(links[peer]) != rank:
                    raise wire.ProtocolError("the worker has taken another rank")
            for peer in (peer for peer in wanted if peer < rank):
                links[peer] = dial()
                _await_far_end(links[peer])
                wire.write_int(links[peer], peer)
            return {peer: self._sockets.enter_context(link.dup()) for peer, link in links.items()}

    def _listen(self) -> socket.socket:
        return self._sockets.enter_context(socket.create_server((wire.HOST, 0)))


def _dial(port: int) -> socket.socket:
    return socket.create_connection((wire.HOST, port), _PATIENCE_S)


def _accept_own(listener: socket.socket) -> socket.socket:
    """Any process on this host can connect."""
    while True:
        connection, _ = listener.accept()
        with contextlib.suppress(OSError):
            if _far_end(connection) is not None:
                connection.settimeout(_PATIENCE_S)
                return connection
        connection.close()


def _await_far_end(connection: socket.socket) -> int:
    """XGBoost has then accepted this connection, and not a stranger's in its place."""
    deadline = time.monotonic() + _PATIENCE_S
    while (fd := _far_end(connection)) is None:
        if time.monotonic() > deadline:
            raise wire.ProtocolError("XGBoost took another process's connection, or none")
        time.sleep(0.001)
    return fd


def _far_end(connection: socket.socket) -> int | None:
    """The descriptor of its other end, if this process holds that."""
    ends = connection.getpeername(), connection.getsockname()
    held = own_sockets(socket.AF_INET)
    return next((fd for fd, local, remote in held if (local, remote) == ends), None)


@contextlib.contextmanager
def _borrowed_listener(port: int) -> Iterator[socket.socket]:
    """XGBoost listens on all interfaces, with no option. This confines it to loopback for good."""
    for fd, local, remote in own_sockets(socket.AF_INET):
        if local[1] == port and remote is None:
            with wrap(os.dup(fd), socket.AF_INET) as listener:
                with contextlib.suppress(OSError):  # before Linux 5.7 it takes a privilege
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                yield listener
            return
    raise wire.ProtocolError(f"this process does not listen on port {port}")
