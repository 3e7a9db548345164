"""The least that an exporter could do: `python bare_server.py HOST PORT BYTES`, for one connection."""

import socket
import sys


def main(host, port, size):
    answer = f"HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n".encode() + bytes(size)
    with socket.create_server((host, port)) as listener:
        print("listening", flush=True)
        connection, _ = listener.accept()
        while connection.recv(4096):
            connection.sendall(answer)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
