"""`helm test`: every agent behind a Service answers, reads its hardware, and completes rings.

Usage: check_agents.py SERVICE PORT [SECONDS]
The status token and TLS come from the variables that `ringwatch status` reads.
"""

import contextlib
import http.client
import json
import os
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GOOD_REASONS = ("held", "no_device", "unsupported")


def should_have_run(lane):
    """Other backends wait for idle GPUs, which a healthy cluster may never have."""
    reason = (lane["why_unknown"] or {}).get("reason")
    return lane["backend"] in ("rdma", "tcp") and reason not in GOOD_REASONS


def problems_of(status, agents):
    for collector in status["collectors"]:
        if not collector["success"]:
            yield f"the collector {collector['name']} fails: {collector['error']}"
    lanes = [lane for lane in status["lanes"] if should_have_run(lane)]
    if agents > 1 and lanes and not any(lane["last_success"] for lane in lanes):
        yield f"no ring has completed; it knows {status['members']} of the {agents} agents"


def get(address, port, path):
    headers, name = {}, os.environ.get("RINGWATCH_TLS_SERVER_NAME", address)
    if token_file := os.environ.get("RINGWATCH_STATUS_TOKEN_FILE"):
        token = Path(token_file).read_text("utf-8-sig").strip().splitlines()[0]
        headers["Authorization"] = f"Bearer {token}"
    with contextlib.closing(http.client.HTTPConnection(address, int(port), timeout=10)) as connection:
        connection.connect()
        if ca_file := os.environ.get("RINGWATCH_TLS_CA_FILE"):
            context = ssl.create_default_context(cafile=ca_file)
            connection.sock = context.wrap_socket(connection.sock, server_hostname=name)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise ValueError(f"{response.status} {response.reason}")
        return response.read()


def is_status_off():
    return os.environ.get("RINGWATCH_STATUS_ACCESS") == "off"


def check_agent(address, port, agents):
    try:
        if is_status_off():
            get(address, port, "/readyz")
            return []
        status = json.loads(get(address, port, "/api/v1/status"))
    except (OSError, ValueError, http.client.HTTPException) as error:
        return [f"{address} does not answer: {error}"]
    return [f"{status['node']}: {problem}" for problem in problems_of(status, agents)]


def check(service, port):
    """Return the number of agents, and their problems."""
    try:
        addresses = sorted({entry[4][0] for entry in socket.getaddrinfo(service, port)})
    except OSError as error:
        return 0, [f"no agent runs behind {service}: {error}"]
    with ThreadPoolExecutor(32) as pool:
        answers = pool.map(lambda address: check_agent(address, port, len(addresses)), addresses)
    return len(addresses), [problem for problems in answers for problem in problems]


def main(service, port, seconds="120"):
    deadline = time.monotonic() + float(seconds)
    while True:
        agents, problems = check(service, port)
        if not problems:
            sys.stdout.write(f"agents that work: {agents}\n")
            if is_status_off():
                sys.stdout.write("status_access is off, so collectors and rings were not checked\n")
            return
        if time.monotonic() > deadline:
            sys.exit("\n".join(problems))
        time.sleep(3)


if __name__ == "__main__":
    main(*sys.argv[1:])
