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
from preheat._system.settings import BUNDLE_SETTINGS, ca_bundles
from preheat._system.threads import spawn

_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]+-----")
_TOUCH_EVERY = 3600.0  # systems delete temporary files that look unused


class RunCertificate:
    """A new key, and a file of authorities with its certificate. A `with` ends with the file."""

    def __init__(self, host: str) -> None:
        certificate, key = _self_signed(host)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` takes only a path
                file.write(certificate + key)
                self.context.load_cert_chain(file.name)
            # The name cannot be listed or guessed, so no one can put a file there on any machine.
            self._bundle = Path(tempfile.mkdtemp(prefix="preheat-run-"), secrets.token_hex())
            self._bundle.write_bytes(b"\n".join([*dict.fromkeys(_trusted()), certificate]))
            self._bundle.chmod(0o644)
            self._bundle.parent.chmod(0o711)
        except OSError as error:
            raise StoreError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to another folder."
            ) from error

    def environment(self) -> dict[str, str]:
        """What makes programs trust it."""
        added = dict.fromkeys(BUNDLE_SETTINGS, str(self._bundle))
        unless_set = {"NODE_EXTRA_CA_CERTS": str(self._bundle)}
        if sys.platform == "darwin":  # where hf_xet trusts only the keychain
            unless_set["HF_HUB_DISABLE_XET"] = "1"
        return added | {name: os.environ.get(name, it) for name, it in unless_set.items()}

    def __enter__(self) -> Self:
        spawn(self._keep_fresh, "bundle")
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._bundle.parent, ignore_errors=True)

    def _keep_fresh(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(_TOUCH_EVERY)
                os.utime(self._bundle)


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


def _trusted() -> Iterator[bytes]:
    """The authorities that Preheat itself trusts, and no key that lies beside them."""
    system = ssl.get_default_verify_paths()
    for name in ca_bundles() or (system.openssl_cafile, system.openssl_capath, certifi.where()):
        for path in Path(name).glob("*.[0-9]") if os.path.isdir(name) else [Path(name)]:
            with contextlib.suppress(OSError):
                yield from _CERTIFICATE.findall(path.read_bytes())
