"""Calls the API server as the pod's ServiceAccount. A client library would cost up to 44 MB for this."""

import contextlib
import functools
import os
import ssl
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec

from ringwatch import __version__
from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.base import CollectorError
from ringwatch.config import values
from ringwatch.config.settings import SettingsError

Reply = TypeVar("Reply")
Query = Mapping[str, str] | None

TIMEOUT = 20
JSON = "application/json"
MERGE_PATCH = "application/strategic-merge-patch+json"  # merges conditions by their type
FROM_CACHE = {"resourceVersion": "0"}  # the API server then leaves etcd alone


class ApiError(CollectorError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def ignoring(*statuses: HTTPStatus) -> Iterator[None]:
    """Suppress an ApiError that has one of these statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


class _Failure(msgspec.Struct):
    message: str = ""


class Metadata(msgspec.Struct):
    """What discovery and the list of pods read of an object's metadata."""

    name: str
    namespace: str = ""
    labels: dict[str, str] = {}


class KubernetesApi:
    """One HTTP session with the API server, shared by discovery, conditions, the drain and the pods."""

    def __init__(self, account_dir: Path, environment: Mapping[str, str] = os.environ) -> None:
        """Raises SettingsError outside a pod."""
        self._server = _server(environment)
        self._account_dir = account_dir
        try:
            self._read_account()
            self.namespace = self._read("namespace")
        except ApiError as error:
            raise SettingsError(
                f"{error}; set automountServiceAccountToken on the pod, or service_account_dir"
            ) from None
        self._threads = ThreadRunner()
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=TIMEOUT),
            headers={"User-Agent": f"ringwatch/{__version__}", "Accept-Encoding": "gzip"},
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def get(self, path: str, reply: type[Reply], query: Query = None, view: str = "") -> Reply:
        """Get and decode an object. `view` asks for less of it: a Table, or PartialObjectMetadata."""
        accept = f"{JSON};as={view};v=v1;g=meta.k8s.io" if view else JSON
        content = await self._call("GET", path, {"Accept": accept}, query)
        try:
            return msgspec.json.decode(content, type=reply)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise ApiError(f"the API server's answer for {path} makes no sense: {error}") from None

    async def create(self, path: str, body: object) -> None:
        await self._call("POST", path, {"Content-Type": JSON}, body=msgspec.json.encode(body))

    async def patch(self, path: str, body: object, query: Query = None) -> None:
        await self._call("PATCH", path, {"Content-Type": MERGE_PATCH}, query, msgspec.json.encode(body))

    async def delete(self, path: str, uid: str) -> None:
        """Delete the object. This fails with 409 if another has taken its name."""
        body = msgspec.json.encode({"preconditions": {"uid": uid}})
        await self._call("DELETE", path, {"Content-Type": JSON}, body=body)

    async def _call(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        query: Query = None,
        body: bytes | None = None,
    ) -> bytes:
        try:
            # The kubelet replaces the token before it expires, which may be within the hour.
            token, tls = await self._threads.run("service account", self._read_account, TIMEOUT)
            async with self._session.request(
                method,
                f"https://{self._server}{path}",
                params=query,
                data=body,
                headers={**headers, "Authorization": f"Bearer {token}"},
                ssl=tls,
                allow_redirects=False,
            ) as response:
                content = await response.read()
        except TimeoutError:
            raise ApiError(f"the API server at {self._server} did not answer within {TIMEOUT} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(f"cannot call the API server at {self._server}: {_cause(error)}") from None
        if response.status // 100 != 2:
            raise ApiError(f"the API server answered {response.status}: {_reason(content)}", response.status)
        return content

    def _read_account(self) -> tuple[str, ssl.SSLContext]:
        try:
            return self._read("token"), _trusting(self._read("ca.crt"))
        except ssl.SSLError:
            raise ApiError(f"{self._account_dir / 'ca.crt'} holds no certificate") from None

    def _read(self, name: str) -> str:
        file = self._account_dir / name
        try:
            content = file.read_bytes().decode("ascii", errors="ignore").strip()
        except OSError as error:
            raise ApiError(f"cannot read {file}: {error.strerror}") from None
        if not content:
            raise ApiError(f"{file} is empty")
        return content


def _server(environment: Mapping[str, str]) -> values.Address:
    if not (host := environment.get("KUBERNETES_SERVICE_HOST")):
        raise SettingsError(
            "the Kubernetes API is needed, but KUBERNETES_SERVICE_HOST is unset: not in a pod?"
        )
    port = environment.get("KUBERNETES_SERVICE_PORT") or "443"
    try:
        return values.Address(host, values.whole_number(65535, minimum=1)(port))
    except ValueError as error:
        raise SettingsError(f"KUBERNETES_SERVICE_PORT: {error}") from None


@functools.lru_cache(maxsize=1)
def _trusting(authority: str) -> ssl.SSLContext:
    # Not the default context: from Python 3.13 its strict mode refuses the CAs of older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    return context


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"ca.crt does not vouch for it: {error.certificate_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return error.os_error.strerror or type(error.os_error).__name__
    return str(error)


def _reason(content: bytes) -> str:
    try:
        return msgspec.json.decode(content, type=_Failure).message
    except (msgspec.MsgspecError, UnicodeError):
        return repr(content[:200].decode(errors="replace"))
