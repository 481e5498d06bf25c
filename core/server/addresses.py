"""Opens listening sockets, and finds the network interface that ranks should communicate over."""

import fcntl
import socket
import struct
from contextlib import suppress

from core.errors import CoreError

BACKLOG = 4096
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.


def listen(host: str, port: int, flags: str) -> socket.socket:
    """Open a listening TCP socket. If that fails, raise a `CoreError` that tells the user to change `flags`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise CoreError(f"cannot listen on {host}:{port}: {cause}; choose another {flags}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def loopback_interface() -> str:
    return socket.if_indextoname(1)


def interface_with(address: str) -> str | None:
    """Return the name of the network interface that has this IPv4 address, or None.

    Gloo must be told the interface: by default it uses the address that the hostname resolves to, which other nodes
    often cannot reach.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # This interface has no IPv4 address.
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
