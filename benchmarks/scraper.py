"""Scrapes as Prometheus does: on one connection that it keeps, and asking for gzip."""

import gzip
import http.client
import time


class Scraper:
    def __init__(self, address):
        self._connection = http.client.HTTPConnection(address, timeout=30)
        self._body = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()

    def scrape(self):
        """Return the seconds from the request to the last byte."""
        start = time.perf_counter()
        self._connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
        response = self._connection.getresponse()
        self._body = response.read()
        seconds = time.perf_counter() - start
        assert response.status == http.HTTPStatus.OK, response.status
        return seconds

    @property
    def text(self):
        """Of the last scrape."""
        return gzip.decompress(self._body)
