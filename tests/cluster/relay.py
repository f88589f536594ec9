"""A TCP relay on loopback that loses what it is told to."""

import socket
import struct
import threading
import time
from contextlib import suppress

FORTH, BACK = "forth", "back"


class Relay:
    def __init__(self, endpoint):
        host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried, self.lost, self.connections, self.resets = bytearray(), 0, 0, 0
        self.bytes_per_second, self.is_down = None, False
        self.lifetimes = iter(())
        """For each new connection, the bytes after which it is reset."""
        self._sockets, self._silenced = [], set()
        self._threads = [self._start(self._accept)]

    def silence(self, *directions):
        """Today's connections stay open, and lose all that goes these ways."""
        self._silenced |= {(n, way) for n in range(self.connections) for way in directions}

    def reset(self):
        for each in self._sockets:
            _interrupt(each)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.reset()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _start(self, work, *arguments):
        (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
        return thread

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                number, self.connections = self.connections, self.connections + 1
                if self.is_down:
                    self._silenced |= {(number, FORTH), (number, BACK)}
                self._threads.append(self._start(self._serve, near, number))

    def _serve(self, near, number):
        with near, suppress(ConnectionError), socket.create_connection(self._target) as far:
            for each in (near, far):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets += [near, far]
            back = self._start(self._pump, far, near, number, BACK)
            self._pump(near, far, number, FORTH, next(self.lifetimes, float("inf")))
            back.join()

    def _pump(self, source, sink, number, way, lifetime=float("inf")):
        with suppress(OSError):
            while data := source.recv(2**15):
                if (lifetime := lifetime - len(data)) < 0:
                    self.resets += 1
                    break
                if (number, way) in self._silenced:
                    self.lost += len(data)
                    continue
                if way == FORTH:
                    self.carried += data
                    if self.bytes_per_second:
                        time.sleep(len(data) / self.bytes_per_second)
                sink.sendall(data)
        _interrupt(source)
        _interrupt(sink)


def _interrupt(connection):
    """Its reader returns and closes it, which sends a reset."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)
