"""A certificate authority, made with openssl."""

import subprocess

from tests.labs.support import require_programs

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc")


class Authority:
    def __init__(self, folder):
        require_programs("openssl")
        folder.mkdir(parents=True, exist_ok=True)
        self.file, self._key = folder / "ca.crt", folder / "ca.key"
        _make(self.file, self._key, "-subj", "/CN=an authority for tests")

    def issue(self, folder, name="IP:127.0.0.1"):
        """Return an agent's settings."""
        folder.mkdir(parents=True, exist_ok=True)
        certificate, key = folder / "tls.crt", folder / "tls.key"
        extensions = ("-addext", f"subjectAltName={name}", "-addext", "basicConstraints=CA:FALSE")
        _make(certificate, key, "-subj", "/CN=agent", "-CA", self.file, "-CAkey", self._key, *extensions)
        return {"tls_cert_file": certificate, "tls_key_file": key, "tls_ca_file": self.file}


def _make(certificate, key, *options):
    command = [
        "openssl",
        "req",
        "-x509",
        "-days",
        "2",
        *NEW_KEY,
        "-out",
        certificate,
        "-keyout",
        key,
        *options,
    ]
    subprocess.run(command, check=True, capture_output=True)
