"""The exchange of results between processes, and the end of all of them when one fails.

Results travel from host to host and not through device collectives. Those would queue behind the next
round of work, compile once for each size, and wait without a word for a peer that has died.
"""

import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

from jaxfit.errors import PeerError
from jaxfit.parallel.rendezvous import receive, send

GRACE_SECONDS = 10.0  # for a process to reach its next exchange and end in order, once another has failed
_DATA, _DONE, _FAILED = b"d", b"k", b"f"  # the last byte of a message


class Peers:
    """One thread reads from each connection, so that sending never waits for the other's work."""

    def __init__(self, process_id: int, links: dict[int, socket.socket]) -> None:
        self.process_id, self._links = process_id, links
        self.bytes_sent = 0
        self._inboxes: dict[int, SimpleQueue[bytearray | None]] = {number: SimpleQueue() for number in links}
        self._own_failure: tuple[str, int] | None = None
        self._trouble: list[str] = []  # of the others, in the order it became known
        self._one_died = False
        self._readers = [threading.Thread(target=self._read, args=(number,), daemon=True) for number in links]
        for reader in self._readers:
            reader.start()

    def exchange(self, data: bytes) -> list[bytes | bytearray]:
        """Every process's `data`, in their order. All must call this equally often."""
        self._tell(data + _DATA)
        parts: dict[int, bytes | bytearray] = {self.process_id: data}
        for number, inbox in self._inboxes.items():
            if (part := inbox.get()) is None:
                inbox.put(None)
                raise PeerError([*self._trouble, f"process {number} ended early; see its output"][0])
            parts[number] = part
        return [parts[number] for number in sorted(parts)]

    def fail(self, message: str, status: int) -> None:
        """Note why this process is about to end, which it has told the user."""
        self._own_failure = message, status

    def leave(self, shut_down: Callable[[], None]) -> None:
        """At exit: wait for the others, and end with an error if any of them did."""
        if not self._own_failure and (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            self.fail(f"{type(error).__name__}: {error}", 1)
        self._tell(self._own_failure[0].encode(errors="replace") + _FAILED if self._own_failure else _DONE)
        for reader in self._readers:
            reader.join()
        if not self._one_died:  # it is a barrier, which the dead never reach
            shut_down()
        if self._one_died or (self._trouble and not self._own_failure):
            self._end_now()

    def _tell(self, message: bytes) -> None:
        # Each starts with its successor, so that not all send to the same one at once.
        for number in sorted(self._links, key=lambda number: (number < self.process_id, number)):
            with suppress(OSError):  # its reader reports that
                send(self._links[number], message)
                self.bytes_sent += len(message)

    def _read(self, number: int) -> None:
        try:
            while (message := receive(self._links[number])).endswith(_DATA):
                message.pop()
                self._inboxes[number].put(message)
            if message.endswith(_FAILED):
                self._note(f"process {number} failed: {message[:-1].decode(errors='replace')}")
        except OSError:
            self._one_died = True
            self._note(f"process {number} died or cannot be reached; see its output, and run the job again")
        self._inboxes[number].put(None)

    def _note(self, trouble: str) -> None:
        self._trouble.append(trouble)
        timer = threading.Timer(GRACE_SECONDS, self._end_now)
        timer.daemon = True
        with suppress(RuntimeError):  # no thread can start during exit, which is under way then
            timer.start()

    def _end_now(self) -> NoReturn:
        with suppress(OSError, ValueError):
            if not self._own_failure:
                print("jaxfit:", self._trouble[0], file=sys.stderr, flush=True)
            sys.stdout.flush()
        os._exit(self._own_failure[1] if self._own_failure else 1)
