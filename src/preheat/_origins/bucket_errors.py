"""obstore's errors, as Preheat's. Their text holds URLs and replies, so none of it is copied."""

import re

from preheat._errors import (
    AccessError,
    Error,
    FormatError,
    NotFoundError,
    OriginError,
    TransientError,
    UsageError,
)
from preheat._origins.ranges import changed

_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "TokenRefreshRequired")


def status_of(error: Exception) -> int:
    text = str(error)
    if "redirect without LOCATION" in text:
        return 301
    found = re.search(r"status code: (\d{3})", text)
    return int(found[1]) if found else 0


def is_about_credentials(error: Exception) -> bool:
    """Whether it was the request for credentials that failed, rather than the bucket's."""
    marks = r"latest/api/token|latest/meta-data|computeMetadata|oauth2|TokenRequest|token request"
    return re.search(marks, str(error)) is not None


def explain(error: Exception, what: str, host: str, advice: str) -> Error:
    text, kind, status = str(error), type(error).__name__, status_of(error)
    found = re.search(r"<Code>([A-Za-z.]{1,64})</Code>", text)
    code = found[1] if found else ""
    said = f"{host} replied {f'{status} {code}'.strip()} for {what}"
    if is_about_credentials(error) and 400 <= status < 500 and status not in (408, 429):
        return AccessError(f"No credentials could be had for {what} ({status}). {advice}")
    if status == 412 or kind == "PreconditionError":
        return changed(what, host)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return NotFoundError(f"{said}: there is no such bucket. Check its name and the endpoint.")
    if status == 404 or isinstance(error, FileNotFoundError):
        return NotFoundError(f"{what} was not found at {host}. Check the bucket and the path.")
    if status in (401, 403) or code in _BAD_CREDENTIALS:
        return AccessError(f"{said}. {advice}")
    if status in (408, 416, 429) or status >= 500 or code == "RequestTimeout":
        return TransientError(f"{said}. Try again later.")
    if status:
        return OriginError(f"{said}. Check the bucket's name, the region and the endpoint.")
    if re.search(r"InvalidCertificate|invalid peer certificate", text):
        return OriginError(
            f"Cannot get {what} from {host}: its certificate is not trusted. If it comes from a "
            "private authority, set SSL_CERT_FILE or AWS_CA_BUNDLE to that authority's certificate."
        )
    if kind == "InvalidPathError" or re.search(r"BadSegment|EmptySegment|InvalidPath", text):
        return FormatError(
            f"{what} holds a name with `..`, `//` or a control character, which could lead "
            "outside the model's folder. Rename or remove it."
        )
    if re.search(r"InvalidListResponse|invalid list response", text):
        return error_page(what, host)
    why = "it timed out" if re.search(r"(?i)timed ?out", text) else "the request failed"
    if "ConnectionRefused" in text:
        why = "connection refused"
    return TransientError(f"Cannot get {what} from {host}: {why}. Check the endpoint and network.")


def error_page(what: str, host: str) -> TransientError:
    return TransientError(
        f"{host} sent an error page in place of the listing of {what}. The endpoint may be wrong, "
        "or a proxy or a login page may be in the way."
    )


def unusable_settings(what: str, advice: str) -> UsageError:
    return UsageError(
        f"The settings for {what} cannot be used: a key, a key file, a certificate or another "
        f"value is malformed. {advice}"
    )
