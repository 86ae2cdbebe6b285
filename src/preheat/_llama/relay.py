"""Stands between llama.cpp and its workers, and swaps each stubbed tensor for the real one."""

import contextlib
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Self

from preheat._errors import Error
from preheat._formats.rules import quote
from preheat._llama import protocol, workers
from preheat._llama.delivery import Courier, Load, Order
from preheat._llama.protocol import Command, ProtocolError, Request, Setting
from preheat._llama.stub import Stub
from preheat._llama.weights import Tensor
from preheat._llama.wire import Closed, Wire
from preheat._system.threads import spawn
from preheat._units import format_size

_LOOK_EVERY = 0.002  # seconds between looks at the other connections, before the first graph
_QUIET_LOOKS = 250  # the kernel may hold back for a moment what the client has already written
_COMPARE_STEP = 1 << 20
_WORTH_CACHING = 4096  # a smaller tensor costs less to send than to offer by its hash


class PlacementError(Error):
    """llama.cpp did not send a stubbed tensor to a worker."""


def misplaced(names: set[str], outcome: str) -> PlacementError:
    first = min(names)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return PlacementError(
        f"llama.cpp keeps {quote(first)}{more} off the workers, and the main host does not "
        f"have their data. {outcome}\nGive every option that places tensors after `--`, where "
        "Preheat sees it, not inside a script. To keep a tensor on the main host, add "
        "`-ot 'NAME=CPU'`."
    )


class Relay:
    """A loopback port for each worker. `failed` is called on the first error.

    `audit` gets the ports, and may raise, before the first client has its greeting answered.
    """

    def __init__(
        self,
        addresses: Collection[str],
        stub: Stub,
        load: Load,
        *,
        audit: Callable[[Mapping[str, str]], object],
        failed: Callable[[], object],
    ) -> None:
        self.stub, self.load = stub, load
        self.error: BaseException | None = None
        self._audit, self._failed = audit, failed
        self.greeted = False
        """Whether any client has connected."""
        self.computing = False
        self.links: set[Link] = set()
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._listeners = {address: socket.create_server(("127.0.0.1", 0)) for address in addresses}
        self.ports = {
            address: f"127.0.0.1:{listener.getsockname()[1]}"
            for address, listener in self._listeners.items()
        }
        """What llama.cpp is to call each worker."""

    def __enter__(self) -> Self:
        for address in self._listeners:
            spawn(lambda address=address: self._listen(address), "relay")  # type: ignore[misc]
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:  # so that `failed` is never running after this
            self._ended.set()
        self.load.weights.cancel()
        for listener in self._listeners.values():
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        for link in list(self.links):
            link.abort()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            self.error = error
            self._ended.set()
            self._failed()

    def _listen(self, address: str) -> None:
        # One connection after another, as the worker takes them.
        while not self._ended.is_set():
            try:
                sock, _ = self._listeners[address].accept()
            except OSError as error:
                self.fail(Error(f"The relay for {address} cannot take a connection: {error}."))
                return
            link = Link(self, address, Wire(sock))
            self.links.add(link)
            link.serve()
            self.links.discard(link)

    def admit_client(self) -> None:
        if not self.greeted:
            self._audit(self.ports)
            self.greeted = True

    def admit_computation(self, asker: "Link") -> None:
        """Wait until every stubbed tensor is on a worker. Raises if one is never going to be."""
        load, quiet = self.load, 0
        while load.due:
            active = any(link.active for link in list(self.links) if link is not asker)
            quiet = 0 if active else quiet + 1
            if quiet > _QUIET_LOOKS and (due := set(load.due)):
                raise misplaced(due, "It was stopped before it computed anything there.")
            if self._ended.wait(_LOOK_EVERY):
                raise Closed(asker.client)
        with self._lock:
            first, self.computing = not self.computing, True
        if first:
            load.hashes.save()
            load.hashes.warn_of_unbound()
            load.say(
                f"The workers loaded {format_size(sum(load.cached))} from their caches, and were "
                f"sent {format_size(sum(load.streamed))}."
            )


class Link:
    """One connection of the client's, and the one to the worker that stands for it."""

    def __init__(self, relay: Relay, address: str, client: Wire) -> None:
        self._relay, self._address = relay, address
        self.client = client
        self._worker: Wire | None = None
        self._courier: Courier | None = None
        self._reading = True
        self._over = False

    @property
    def active(self) -> bool:
        # In the order in which a tensor passes through, so that one on the move is not missed.
        return self.client.readable() or self._reading or bool(self._courier and self._courier.busy)

    def abort(self) -> None:
        self._over = True
        self.client.abort()
        if self._worker is not None:
            self._worker.abort()

    def serve(self) -> None:
        try:
            self._pass_requests(*self._greet())
        except BaseException as error:
            self._fail(error)
        self.abort()
        self.client.close()
        if self._courier is not None:
            self._courier.close()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Closed):
            if error.wire is self.client:
                return
            error = workers.lost(self._address)
        if not self._over:
            self._relay.fail(error)

    def _greet(self) -> tuple[Wire, Courier]:
        if self.client.peek(lambda data: data[0] if data else None) != Command.HELLO:
            raise Closed(self.client)  # not llama.cpp, and so no reason to stop it
        self.client.skip(self.client.peek(protocol.parse_request).length)
        self._relay.admit_client()
        self._worker, hello = workers.connect(self._address)
        self._courier = Courier(
            self._relay.load,
            self._address,
            self._worker,
            has_cache=hello.has_cache,
            failed=self._fail,
        )
        self.client.send(protocol.hello_reply(hello))
        return self._worker, self._courier

    def _pass_requests(self, worker: Wire, courier: Courier) -> None:
        relay, client = self._relay, self.client
        while True:
            if not relay.computing and not client.held:
                self._reading = False
                client.readable(wait=True)
                self._reading = True
            try:
                request = client.peek(protocol.parse_request)
            except Closed:
                worker.end_by_reset(not courier.is_done)
                raise
            if request.setting is not None and self._intercept(request.setting, worker, courier):
                continue
            courier.drain()
            if not relay.computing and request.command in protocol.COMPUTING:
                relay.admit_computation(self)
            self._pass(request, worker)

    def _pass(self, request: Request, worker: Wire) -> None:
        self.client.forward(request.length, worker)
        if request.answered:
            worker.forward(worker.peek(protocol.parse_reply), self.client)

    def _intercept(self, setting: Setting, worker: Wire, courier: Courier) -> bool:
        """Deal with a SET_TENSOR that is one of the model's. False leaves it untouched."""
        stub, client = self._relay.stub, self.client
        if (tensor := stub.tagged(setting.start)) is not None:
            if setting.offset or setting.size != tensor.size:
                raise ProtocolError(
                    f"The program sends {quote(tensor.name)} in pieces, which Preheat cannot "
                    "replace.\nFetch the model with `preheat pull`, and run the program on that."
                )
            courier.submit(Order(tensor, setting.record))
            client.skip(protocol.SETTING_HEAD + setting.size)
            return True
        tensor = stub.real.get(setting.name)
        if tensor is None or setting.offset or not _WORTH_CACHING <= setting.size == tensor.size:
            return False
        self._compare(tensor, setting, worker, courier)
        return True

    def _compare(self, tensor: Tensor, setting: Setting, worker: Wire, courier: Courier) -> None:
        """A tensor that the stub really holds, such as a tied embedding, need not be sent either.

        A draft model has tensors of the same names and sizes, so only the bytes tell.
        """
        stub, client = self._relay.stub, self.client
        client.skip(protocol.SETTING_HEAD)
        for at in range(0, tensor.size, _COMPARE_STEP):
            piece = client.take(min(_COMPARE_STEP, tensor.size - at))
            if piece != stub.read(tensor, at, len(piece)):
                courier.drain()
                worker.send(protocol.set_tensor(setting.record, 0, tensor.size, cache=False))
                for same in range(0, at, _COMPARE_STEP):
                    worker.send(stub.read(tensor, same, _COMPARE_STEP))
                worker.send(piece)
                client.forward(tensor.size - at - len(piece), worker)
                return
        courier.submit(Order(tensor, setting.record))
