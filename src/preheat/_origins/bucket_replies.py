"""What buckets answer: listings, checksums and errors. No message copies a reply's text."""

import base64
import re
from typing import TYPE_CHECKING

from preheat._errors import AccessError, Error, NotFoundError, OriginError, TransientError
from preheat._http.response import Response
from preheat._manifest import File
from preheat._origins.ranges import content_range

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "TokenRefreshRequired")
# What Azure tells a stranger of a private container, and of a private account.
_HIDDEN = ("ResourceNotFound", "PublicAccessNotPermitted")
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
# Each kind's size in bytes, the quickest to compute first.
_CHECKSUMS = {"crc64nvme": 8, "crc32c": 4, "crc32": 4, "sha256": 32, "sha1": 20, "md5": 16}


def parse_xml(body: bytes, *names: str) -> "Element | None":
    """The body's XML, with no namespaces, if its root has one of these names."""
    from xml.etree import ElementTree

    try:
        root = ElementTree.fromstring(body.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError):
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root if root.tag in names else None


def stated_checksum(head: Response) -> str:
    """The quickest checksum of the whole object that a HEAD states, as `KIND:HEX`; or nothing.

    An ETag is never taken for one: with encryption it looks like an MD5, and is none.
    """
    stated = dict(re.findall(r"(\w+)=([^, ]+)", head.header("X-Goog-Hash")))
    if head.header("X-Amz-Checksum-Type").upper() != "COMPOSITE":  # That is of the parts' own.
        stated = {kind: head.header(f"X-Amz-Checksum-{kind}") for kind in _CHECKSUMS} | stated
    if head.header("X-Ms-Blob-Type") == "BlockBlob":  # Other blobs keep theirs as they change.
        stated["md5"] = head.header("Content-MD5")
    for kind, size in _CHECKSUMS.items():
        try:  # Older stores tell a composite checksum only by `-PARTS` at its end.
            digest = base64.b64decode(stated.get(kind, ""), validate=True)
        except ValueError:
            continue
        if len(digest) == size:
            return f"{kind}:{digest.hex()}"
    return ""


def _error_code(response: Response, body: bytes) -> str:
    found = re.search(rb"<Code>([A-Za-z.]{1,64})</Code>", body)
    code = found[1].decode() if found else response.header("X-Ms-Error-Code")
    return code if re.fullmatch(r"[A-Za-z.]{1,64}", code) else ""


def refusal(response: Response, body: bytes, advice: str) -> Error:
    """The error for a status that is no success."""
    status, code = response.status, _error_code(response, body)
    said = f"{response.host} replied {f'{status} {code}'.strip()} for {response.what}"
    if response.is_transient or code == "RequestTimeout":
        message = f"{said}. Try again later."
        return TransientError(message, retry_after=response.retry_after, status=status)
    if status == 407:
        return response.failure()
    for mark, kind, cause in _CAUSES:
        if re.search(mark, f"<Code>{code}<{body.decode('ascii', 'replace')}"):
            return kind(f"{said}: {cause}")
    if status in (401, 403) or code in (*_BAD_CREDENTIALS, *_HIDDEN):
        return AccessError(f"{said}. {advice}")
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return NotFoundError(f"{said}: there is no such bucket. Check its name and the endpoint.")
    if status == 404:
        return NotFoundError(
            f"{response.what} was not found at {response.host}. Check the bucket and the path."
        )
    return OriginError(  # The reply to a HEAD has no body to say which.
        f"{said}. Check the bucket's name, the region and the endpoint, and that temporary "
        "credentials have not expired."
    )


def check_not_compressed(response: Response, file: File) -> None:
    """Refuse an object that is stored compressed: its listed size is not its content's."""
    span, _ = content_range(response)
    # What a proxy compresses on the way is not as long as the bytes that were asked for.
    is_as_listed = response.header("Content-Length") == str(len(span) if span else file.size)
    if is_unpacked(response) or (response.encoding and is_as_listed):
        response.close()
        raise compressed(response.what)


def is_unpacked(response: Response) -> bool:
    """GCS unpacks on the way what is stored with gzip, and then gives no length."""
    return response.header("X-Goog-Stored-Content-Encoding").lower() == "gzip"


def compressed(what: str) -> OriginError:
    return OriginError(
        f"{what} is stored compressed (it has a Content-Encoding), so it cannot be read in ranges. "
        "Upload it again without compression."
    )
