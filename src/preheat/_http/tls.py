"""Whom TLS connections trust."""

import os
import ssl
import threading

from preheat._errors import UsageError
from preheat._system.forks import delays_forks, renewed_in_child

_contexts_lock = renewed_in_child(threading.Lock())
_contexts: dict[tuple[tuple[str, ...], str], ssl.SSLContext] = {}


@delays_forks
def tls_context(bundles: tuple[str, ...], extra: str) -> ssl.SSLContext:
    """`bundles` replace the usual authorities. `extra` adds to them, as it is meant for S3."""
    with _contexts_lock:  # Loading takes tens of milliseconds: once, not once a thread.
        if (bundles, extra) not in _contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            paths = [*bundles, extra]
            if not bundles:
                import certifi

                context.load_default_certs()
                paths.append(certifi.where())
            for path in filter(None, dict.fromkeys(paths)):
                _trust(context, path)
            _contexts[bundles, extra] = context
        return _contexts[bundles, extra]


def keychain_context() -> ssl.SSLContext:
    """Leaves trust to macOS. It makes one handshake at a time, so each connection has its own."""
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _trust(context: ssl.SSLContext, path: str) -> None:
    try:
        if os.path.isdir(path):
            context.load_verify_locations(capath=path)
        else:
            context.load_verify_locations(cafile=path)
    except OSError as error:
        raise UsageError(
            f"{path} is missing, or holds no PEM certificate. Check SSL_CERT_FILE, SSL_CERT_DIR, "
            "REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE and AWS_CA_BUNDLE."
        ) from error
