"""Connect every process of a job to every other. All report to process 0, which tells them about the rest."""

import ipaddress
import json
import secrets
import socket
import struct
import time
from contextlib import suppress
from typing import Any

from jaxfit.errors import InputError, PeerError
from jaxfit.parallel.launchers import Place

_LENGTH = struct.Struct("!Q")
GREETING_BYTES = 1 << 16
GREETING_SECONDS = 5.0  # how long a caller that is not one of ours can hold up the rest


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def send(link: socket.socket, message: bytes) -> None:
    link.sendall(_LENGTH.pack(len(message)) + message)


def receive(link: socket.socket, most_bytes: float = float("inf")) -> bytearray:
    def read(count: int) -> bytearray:
        rest = memoryview(data := bytearray(count))
        while len(rest):
            if not (arrived := link.recv_into(rest)):
                raise ConnectionError("the connection was closed")
            rest = rest[arrived:]
        return data

    (length,) = _LENGTH.unpack(read(_LENGTH.size))
    if length > most_bytes:
        raise ConnectionError("the other end is not jaxfit")
    return read(length)


def meet(place: Place, about: Any, seconds: float) -> tuple[dict[int, socket.socket], list[Any]]:
    """A connection to each other process, and each process's `about`. The coordinator's port is left free."""
    deadline = time.monotonic() + seconds
    try:
        links, table = (_call if place.process_id else _host)(place, about, deadline)
    except (OSError, ValueError) as error:
        raise PeerError(
            f"process {place.process_id} could not join the others at {place.coordinator} ({error}); "
            "check that all are started and can reach it, or raise JAXFIT_JOIN_SECONDS"
        ) from None
    for link in links.values():
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links, [entry["about"] for entry in table]


def _host(place: Place, about: Any, deadline: float) -> tuple[dict[int, socket.socket], list[Any]]:
    links: dict[int, socket.socket] = {}
    entries = {0: {"about": about}}
    problem = None
    with _listen(place, place.port) as server:
        while len(entries) < place.processes and not problem:
            try:
                link, entry = _accept(server, "jaxfit", deadline)
            except TimeoutError:
                missing = ", ".join(str(i) for i in range(place.processes) if i not in entries)
                problem = f"process {missing} did not turn up; start all, or raise JAXFIT_JOIN_SECONDS"
                break
            number = entry["id"]
            if number in entries or entry.get("processes") != place.processes:
                problem = "the processes disagree; give all one --processes, and each its own --process-id"
                number = -1
            links[number], entries[number] = link, entry | {"host": link.getpeername()[0]}
    if problem:
        for link in links.values():
            with link, suppress(OSError):
                _send_json(link, {"problem": problem})
        raise PeerError(problem)
    table = [entries[number] for number in range(place.processes)]
    word = secrets.token_hex()
    for link in links.values():
        _send_json(link, {"table": table, "word": word})
    return links, table


def _call(place: Place, about: Any, deadline: float) -> tuple[dict[int, socket.socket], list[Any]]:
    own = place.process_id
    with _listen(place, 0) as server:
        links = {0: _connect(place.host, place.port, deadline)}
        entry = {"id": own, "processes": place.processes, "port": server.getsockname()[1], "about": about}
        _send_json(links[0], entry | {"word": "jaxfit"})
        reply = json.loads(receive(links[0], GREETING_BYTES * place.processes))
        if "problem" in reply:
            raise PeerError(reply["problem"])
        deadline += GREETING_SECONDS * 2  # the last one may have come just in time
        for number, other in enumerate(reply["table"][1:own], 1):
            # One that reached process 0 by loopback is on the same host as that.
            host = place.host if is_loopback(other["host"]) else other["host"]
            links[number] = _connect(host, other["port"], deadline)
            _send_json(links[number], {"id": own, "word": reply["word"]})
        while len(links) < place.processes - 1:
            link, entry = _accept(server, reply["word"], deadline)
            links[entry["id"]] = link
    return links, reply["table"]


def _listen(place: Place, port: int) -> socket.socket:
    try:
        if is_loopback(place.host):
            family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
            return socket.create_server((place.host, port), family=family)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port} ({error}); choose another --coordinator") from None


def _accept(server: socket.socket, word: str, deadline: float) -> tuple[socket.socket, dict[str, Any]]:
    while (left := deadline - time.monotonic()) > 0:
        server.settimeout(left)
        link, _ = server.accept()
        link.settimeout(GREETING_SECONDS)
        with suppress(OSError, ValueError):
            entry = json.loads(receive(link, GREETING_BYTES))
            if isinstance(entry, dict) and entry.get("word") == word and isinstance(entry.get("id"), int):
                return link, entry
        link.close()
    raise TimeoutError("timed out")


def _connect(host: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            link = socket.create_connection((host, port), max(deadline - time.monotonic(), 0.1))
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            # A little longer than process 0 waits, since it can say who is missing.
            link.settimeout(max(deadline - time.monotonic(), 0) + 2 * GREETING_SECONDS)
            return link


def _send_json(link: socket.socket, value: Any) -> None:
    send(link, json.dumps(value).encode())
