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
from preheat._manifest import File
from preheat._origins.ranges import changed, content_range
from preheat._origins.response import Response

_BAD_CREDENTIALS = (
    *("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "TokenRefreshRequired"),
    # What Azure tells a stranger of a private container, and of a private account.
    *("ResourceNotFound", "PublicAccessNotPermitted"),
)
# Refusals that other credentials would not cure, by a mark in the reply's body.
_CAUSES: tuple[tuple[str, type[Error], str], ...] = (
    (
        r"<Code>(InvalidObjectState|BlobArchived|BlobBeingRehydrated)<",
        OriginError,
        "it is archived. Restore it to a tier that can be read, and try again once that is done.",
    ),
    (
        r"<Code>RequestTimeTooSkewed<|Request date header too old",
        AccessError,
        "this machine's clock is too far from the store's. Set the clock.",
    ),
    (
        r"Signature not valid in the specified time frame|Signed expiry time",
        AccessError,
        "the shared access signature has expired, or is not valid yet. Make a new one.",
    ),
    (
        r"<Code>UserProjectMissing<",
        AccessError,
        "the requester pays for this bucket, and Preheat cannot name a project to bill. Copy the "
        "files with `gcloud storage cp --billing-project`.",
    ),
    (
        r"<Code>KMS\.|kms:Decrypt",
        AccessError,
        "its KMS key cannot be used. Check that the key is enabled, and allows kms:Decrypt.",
    ),
)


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
    for mark, error_class, cause in _CAUSES:
        if 400 <= status < 500 and re.search(mark, text):
            return error_class(f"{said}: {cause}")
    if status in (401, 403) or code in _BAD_CREDENTIALS:
        return AccessError(f"{said}. {advice}")
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return NotFoundError(f"{said}: there is no such bucket. Check its name and the endpoint.")
    if status == 404 or isinstance(error, FileNotFoundError):
        return NotFoundError(f"{what} was not found at {host}. Check the bucket and the path.")
    if status in (408, 416, 429) or status >= 500 or code == "RequestTimeout":
        return TransientError(f"{said}. Try again later.", status=status)
    if status:  # The reply to a HEAD has no body to say which.
        return OriginError(
            f"{said}. Check the bucket's name, the region and the endpoint, and that temporary "
            "credentials have not expired."
        )
    if "MissingContentLength" in text and "GCS error" in text:
        return _compressed(what)  # GCS gives no length for what it unpacks on the way.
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


def check_not_compressed(response: Response, file: File) -> None:
    """Refuse an object that is stored compressed: its listed size is not its content's."""
    span, _ = content_range(response)
    # What a proxy compresses on the way is not as long as the bytes that were asked for.
    is_as_listed = response.header("Content-Length") == str(len(span) if span else file.size)
    is_unpacked = response.header("X-Goog-Stored-Content-Encoding").lower() == "gzip"
    if response.status in (200, 206) and (is_unpacked or (response.encoding and is_as_listed)):
        response.close()
        raise _compressed(response.what)


def _compressed(what: str) -> OriginError:
    return OriginError(
        f"{what} is stored compressed (it has a Content-Encoding), so it cannot be read in ranges. "
        "Upload it again without compression."
    )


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
