"""Stands between llama.cpp and its workers, and swaps each stubbed tensor for the real one."""

import contextlib
import functools
import socket
import struct
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from preheat._errors import Error
from preheat._formats.rules import quote
from preheat._llama import protocol, workers
from preheat._llama.delivery import TensorDelivery, TensorOrder, TensorSender
from preheat._llama.plan import PlacementError, RunPlan, misplaced
from preheat._llama.program import UserProgram, kill_stragglers
from preheat._llama.protocol import Command, ProtocolError, RpcRequest, TensorWrite
from preheat._llama.stub import Stub
from preheat._llama.weights import Tensor
from preheat._llama.wire import PeerGone, RpcSocket
from preheat._llama.workers import WorkerConnection
from preheat._system.threads import parallel, spawn
from preheat._units import format_size

_LOOK_EVERY = 0.002  # seconds between looks at the other connections, before the first graph
_QUIET_LOOKS = 250  # the kernel may hold back for a moment what the client has already written
_COMPARE_STEP = 1 << 20
_WORTH_CACHING = 4096  # a smaller tensor costs less to send than to offer by its hash


class RpcRelay:
    """A loopback port for each worker, for the program alone. The first error kills the program.

    llama.cpp greets its workers while it reads its arguments, and the stub cannot be loaded until
    it has greeted them all with arguments that pass the audit.
    """

    def __init__(
        self, plan: RunPlan, stub: Stub, path: Path, delivery: TensorDelivery, program: UserProgram
    ) -> None:
        self.stub, self.delivery = stub, delivery
        self._plan, self._path, self._program = plan, path, program
        self.error: BaseException | None = None
        self.ungreeted = set(plan.workers)
        self.computing = False
        self._links: set[RelayedConnection] = set()
        self._audited: list[list[str]] = []
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._listeners = {it: socket.create_server(("127.0.0.1", 0)) for it in plan.workers}
        self.ports: Mapping[str, str] = {
            address: f"127.0.0.1:{listener.getsockname()[1]}"
            for address, listener in self._listeners.items()
        }
        """What llama.cpp is to call each worker."""

    def __enter__(self) -> Self:
        for address in self._listeners:
            spawn(functools.partial(self._listen, address), "relay")
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:  # so that `fail` is never running after this
            self._ended.set()
        kill_stragglers(self._path)
        self._plan.weights.cancel()
        for listener in self._listeners.values():
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        parallel(RelayedConnection.close, list(self._links), len(self._listeners))

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if not self._ended.is_set():
                self.error = error
                self._ended.set()
                self.stub.lock()
                kill_stragglers(self._path)
                self._program.kill()

    def _listen(self, address: str) -> None:
        # One connection after another, as the worker takes them.
        while not self._ended.is_set():
            try:
                sock, _ = self._listeners[address].accept()
            except OSError as error:
                self.fail(Error(f"The relay for {address} cannot take a connection: {error}."))
                return
            with sock:
                if self._program.made(sock):
                    self._links.add(link := RelayedConnection(self, address, RpcSocket(sock)))
                    link.serve()
                    self._links.discard(link)

    def audit(self) -> None:
        """Raises unless the program's real arguments send every stubbed tensor through here."""
        commands = [*self._program.commands({str(self._path), ",".join(self.ports.values())})]
        if not commands:
            raise PlacementError(
                "The program's arguments cannot be read, so it was stopped before it loaded "
                "anything.\nRun llama.cpp as this user, with the arguments that Preheat adds."
            )
        for command, environ in commands:
            if command not in self._audited:
                self._plan.audit(command, environ, self.ports)
                self._audited.append(command)

    def greeted(self, address: str) -> None:
        with self._lock:
            if self.ungreeted == {address} and not self._ended.is_set():
                self.stub.unlock()
            self.ungreeted.discard(address)

    def admit_computation(self, asker: "RelayedConnection") -> None:
        """Wait until every stubbed tensor is on a worker. Raises if one is never going to be."""
        delivery, quiet = self.delivery, 0
        while delivery.due:
            active = any(link.active for link in list(self._links) if link is not asker)
            quiet = 0 if active else quiet + 1
            if quiet > _QUIET_LOOKS and (due := set(delivery.due)):
                raise misplaced(due, "It was stopped before it computed anything there.")
            if self._ended.wait(_LOOK_EVERY):
                raise PeerGone(asker.client)
        with self._lock:
            first, self.computing = not self.computing, True
        if first:
            delivery.hashes.save()
            sizes, tensors = dict(delivery.sizes), self._plan.weights.tensors
            sent = sum(size for name, size in sizes.items() if name in delivery.sent)
            delivery.say(
                f"The workers loaded {format_size(sum(sizes.values()) - sent)} from their caches, "
                f"and were sent {format_size(sent)}. Checked at the level "
                f'"{delivery.hashes.level(tensors[name] for name in sizes).label}".'
            )


class RelayedConnection:
    """One connection of the program's, and the one to the worker that stands for it."""

    _worker: WorkerConnection
    _sender: TensorSender

    def __init__(self, relay: RpcRelay, address: str, client: RpcSocket) -> None:
        self._relay, self._address = relay, address
        self.client = client
        self._reading = True
        self._is_open = self._is_over = False

    @property
    def active(self) -> bool:
        # In the order in which a tensor passes through, so that one on the move is not missed.
        return self.client.readable() or self._reading or self._sender.busy

    def close(self) -> None:
        """From any thread."""
        self._is_over = True
        self.client.abort()
        if self._is_open:
            self._worker.close()

    def serve(self) -> None:
        try:
            self._greet()
            self._pass_requests()
        except BaseException as error:
            self._fail(error)
        self.close()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, PeerGone):
            if error.wire is self.client:
                return
            error = workers.lost(self._address)
        if not self._is_over:
            self._relay.fail(error)

    def _greet(self) -> None:
        relay, client = self._relay, self.client
        if client.peek(lambda data: data[0] if data else None) != Command.HELLO:
            raise PeerGone(client)  # not llama.cpp, and so no reason to stop it
        client.skip(client.peek(protocol.parse_request).length)
        relay.audit()
        self._worker = WorkerConnection(self._address)
        self._sender, self._is_open = TensorSender(relay.delivery, self._worker, self._fail), True
        client.send(protocol.hello_reply(self._worker.hello))
        if self._address in relay.ungreeted:
            try:
                client.peek(protocol.parse_request)
            except PeerGone:
                raise protocol.foreign(f"hung up on the greeting of {self._address}") from None
            relay.greeted(self._address)

    def _pass_requests(self) -> None:
        relay, client = self._relay, self.client
        while True:
            if not relay.computing and not client.held:
                self._reading = False
                client.readable(wait=True)
                self._reading = True
            request = client.peek(protocol.parse_request)
            if request.setting is not None and self._intercept(request.setting):
                continue
            self._sender.drain()
            if not relay.computing and request.command in protocol.COMPUTING:
                relay.admit_computation(self)
            with self._worker.lock:
                self._pass(request)

    def _pass(self, request: RpcRequest) -> None:
        client, worker = self.client, self._worker.wire
        if request.command is Command.ALLOC_BUFFER:  # a checksum needs each buffer's device
            asked = struct.unpack("<9xIQ", client.take(request.length))
            client.send(protocol.reply(struct.pack("<QQ", *self._worker.allocate(*asked))))
            return
        client.forward(request.length, worker)
        if request.answered:
            worker.expect(length := worker.peek(protocol.parse_reply))
            worker.forward(length, client)

    def _intercept(self, setting: TensorWrite) -> bool:
        """Deal with a SET_TENSOR that is one of the model's. False leaves it untouched."""
        stub, client = self._relay.stub, self.client
        if (tensor := stub.tagged(setting.start)) is not None:
            if setting.offset or setting.size != tensor.size:
                raise ProtocolError(
                    f"The program sends {quote(tensor.name)} in pieces, which Preheat cannot "
                    "replace.\nFetch the model with `preheat pull`, and run the program on that."
                )
            self._sender.submit(TensorOrder(tensor, setting.record))
            client.skip(protocol.SETTING_HEAD + setting.size)
            return True
        tensor = stub.real.get(setting.name)
        if tensor is None or setting.offset or not _WORTH_CACHING <= setting.size == tensor.size:
            return False
        self._compare(tensor, setting)
        return True

    def _compare(self, tensor: Tensor, setting: TensorWrite) -> None:
        """A tensor that the stub really holds, such as a tied embedding, need not be sent either.

        A draft model has tensors of the same names and sizes, so only the bytes tell.
        """
        stub, client, worker = self._relay.stub, self.client, self._worker.wire
        client.skip(protocol.SETTING_HEAD)
        for at in range(0, tensor.size, _COMPARE_STEP):
            part = client.take(min(_COMPARE_STEP, tensor.size - at))
            if part != stub.read(tensor, at, len(part)):
                self._sender.drain()
                worker.send(protocol.set_tensor(setting.record, 0, tensor.size, cache=False))
                for same in range(0, at, _COMPARE_STEP):
                    worker.send(stub.read(tensor, same, _COMPARE_STEP))
                worker.send(part)
                client.forward(tensor.size - at - len(part), worker)
                return
        self._sender.submit(TensorOrder(tensor, setting.record))
