"""What port scanners and lost clients do with a connection to a probe's port."""

import socket
import struct
from pathlib import Path

LISTENING = "0A"


def silent(_connection):
    pass


def talkative(connection):
    connection.sendall(b"GET / HTTP/1.0\r\n\r\n" * 500)


def curt(connection):
    connection.sendall(b"\0")


def leaving(connection):
    connection.close()


def resetting(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def probe_ports(agent):
    """Those that listen on the management address of an agent in a namespace, but for its own."""
    address = socket.inet_aton(agent.host)[::-1].hex().upper()
    rows = map(str.split, Path(f"/proc/{agent.process.pid}/net/tcp").read_text().splitlines())
    ports = {int(row[1][-4:], 16) for row in rows if row[1].startswith(address) and row[3] == LISTENING}
    return {port for port in ports if f"{agent.host}:{port}" != agent.address}
