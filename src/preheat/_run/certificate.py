"""The certificate by which a program knows its own run's endpoint.

A program sends its token to whatever answers at `HF_ENDPOINT`, and loads what that sends. On
another machine, or once the endpoint is gone, any account may have the port. None has the key.
"""

import contextlib
import ipaddress
import os
import re
import secrets
import shutil
import ssl
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from preheat._errors import StoreError
from preheat._system.settings import USUAL_BUNDLE, ca_folders, path_setting, setting
from preheat._system.threads import spawn

_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]+-----")
# Debian's and Red Hat's. A Python from conda has an OpenSSL that looks elsewhere.
_SYSTEMS = "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"
_TOUCH_EVERY = 3600.0  # systems delete temporary files that look unused


class RunCertificate:
    """A new key, and the bundles of authorities that have its certificate. A `with` ends them."""

    def __init__(self, host: str) -> None:
        certificate, key = _self_signed(host)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.environment: dict[str, str] = {}
        """What makes programs trust it, besides all that they trusted before."""
        if sys.platform == "darwin":  # where hf_xet trusts only the keychain
            self.environment["HF_HUB_DISABLE_XET"] = setting("HF_HUB_DISABLE_XET") or "1"
        try:
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` takes only a path
                file.write(certificate + key)
                self.context.load_cert_chain(file.name)
            self._folder = Path(tempfile.mkdtemp(prefix="preheat-run-"))
            self._folder.chmod(0o711)
            written = dict[tuple[str, ...], str]()
            for name, (paths, suffix) in _trust_by_setting().items():
                if paths not in written:
                    written[paths] = self._write(suffix, [*_authorities(paths), certificate])
                self.environment[name] = written[paths]
        except OSError as error:
            raise StoreError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to another folder."
            ) from error

    def _write(self, suffix: str, certificates: list[bytes]) -> str:
        """Its name cannot be listed or guessed, so no one can put a file there on any machine."""
        bundle = self._folder / f"{secrets.token_hex(16)}{suffix}"
        bundle.write_bytes(b"\n".join(dict.fromkeys(certificates)))
        bundle.chmod(0o644)
        return str(bundle)

    def __enter__(self) -> Self:
        spawn(self._keep_fresh, "bundles")
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _keep_fresh(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(_TOUCH_EVERY)
                for bundle in self._folder.iterdir():
                    os.utime(bundle)


def _self_signed(host: str) -> tuple[bytes, bytes]:
    """A certificate for that address, which can vouch for no other, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    serial = x509.random_serial_number()  # in the name too: nested runs share a bundle
    name = x509.Name.from_rfc4514_string(f"CN=preheat run {serial:x}")
    builder = (
        x509.CertificateBuilder(name, name, key.public_key(), serial)
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))]),
            critical=False,
        )
    )
    pem = serialization.Encoding.PEM
    return (
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _trust_by_setting() -> dict[str, tuple[tuple[str, ...], str]]:
    """The files and folders that the readers of each trust now, and the suffix for their bundle."""
    system = ssl.get_default_verify_paths()
    usual = system.openssl_cafile, system.openssl_capath, certifi.where(), *_SYSTEMS
    folders = ca_folders()

    def trust(*names: str, besides: tuple[str, ...] = ()) -> tuple[tuple[str, ...], str]:
        named = path_setting(*names)
        is_usual = not named or named.endswith(USUAL_BUNDLE)
        return ((named,) if named else usual) + besides, USUAL_BUNDLE if is_usual else ".pem"

    return {
        "SSL_CERT_FILE": trust("SSL_CERT_FILE", besides=folders),
        "REQUESTS_CA_BUNDLE": trust("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
        "CURL_CA_BUNDLE": trust("CURL_CA_BUNDLE", "SSL_CERT_FILE", besides=folders),
        "NODE_EXTRA_CA_CERTS": ((path_setting("NODE_EXTRA_CA_CERTS"),), ".pem"),
    }


def _authorities(paths: tuple[str, ...]) -> Iterator[bytes]:
    """Their certificates, and no key that lies beside them."""
    for name in dict.fromkeys(map(os.path.realpath, filter(None, paths))):
        for path in Path(name).glob("*.[0-9]") if os.path.isdir(name) else [Path(name)]:
            with contextlib.suppress(OSError):
                yield from _CERTIFICATE.findall(path.read_bytes())
