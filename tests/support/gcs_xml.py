"""Runs gcp-storage-emulator on a port, with the parts of GCS's XML API that it lacks.

Preheat speaks only that API, and of it the emulator has GET and PUT. Added here, over its storage:
HEAD, DELETE, listing, copies, uploads in parts, an object's ETag, date and generation, and
conditions on them. These parts are a stand-in, and so weaker evidence than the emulator's own.
"""

import base64
import hashlib
import sys
from datetime import datetime
from email.utils import format_datetime
from functools import partial
from http import HTTPStatus
from http.server import HTTPServer
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.storage import Storage

BUCKET = r"^/(?P<bucket_name>[-.\w]+)"
UPLOADS = {}
"""By id: each part, by its number and ETag."""


def etag(entry):
    return f'"{base64.b64decode(entry["md5Hash"]).hex()}"'


def describe(request, response, storage):
    entry = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
    response["ETag"] = etag(entry)
    response["Last-Modified"] = format_datetime(datetime.fromisoformat(entry["updated"]), True)
    response["x-goog-generation"] = entry["generation"]
    return entry


def download(request, response, storage):
    entry = describe(request, response, storage)
    generation = entry["generation"]
    if request.query.get("generation", [generation]) != [generation]:
        raise NotFound
    conditions = {"If-Match": etag(entry), "x-goog-if-generation-match": generation}
    if all(request.get_header(name, value) == value for name, value in conditions.items()):
        objects.download(request, response, storage)
    else:
        response.status = HTTPStatus.PRECONDITION_FAILED


def upload(request, response, storage):
    # The emulator reads an empty body as none, and a JSON one as a request.
    request._data = server._read_raw_data(request._request_handler) or b""
    if source := request.get_header("x-goog-copy-source"):
        request._data = storage.get_file(*unquote(source).lstrip("/").split("/", 1))
        objects.xml_upload(request, response, storage)
        response.write_file("<CopyObjectResult/>", "application/xml")
    elif "uploadId" in request.query:
        response["ETag"] = tag = f'"{hashlib.md5(request.data).hexdigest()}"'
        UPLOADS[request.query["uploadId"][0]][request.query["partNumber"][0], tag] = request.data
    else:
        objects.xml_upload(request, response, storage)
        describe(request, response, storage)


def begin_or_complete(request, response, storage):
    if "uploadId" in request.query:
        parts = UPLOADS[request.query["uploadId"][0]]
        named = ElementTree.fromstring(request.data)
        request._data = b"".join(parts.pop((part[0].text, part[1].text)) for part in named)
        objects.xml_upload(request, response, storage)
        response.write_file("<CompleteMultipartUploadResult/>", "application/xml")
    else:
        UPLOADS[number := str(len(UPLOADS))] = {}
        result = "InitiateMultipartUploadResult"
        response.write_file(f"<{result}><UploadId>{number}</UploadId></{result}>", "text/xml")


def delete(request, response, storage):
    if "uploadId" in request.query:
        UPLOADS[request.query["uploadId"][0]].clear()
    else:
        objects.delete(request, response, storage)


def listing(request, response, storage):
    def tag(name, text):
        return f"<{name}>{escape(text)}</{name}>"

    prefix, delimiter = (request.query.get(name, [None])[0] for name in ("prefix", "delimiter"))
    entries, folders = storage.get_file_list(request.params["bucket_name"], prefix, delimiter)
    rows = [
        f"<Contents>{tag('Key', entry['name'])}{tag('Size', entry['size'])}"
        f"{tag('LastModified', entry['updated'])}{tag('ETag', etag(entry))}"
        f"{tag('Generation', entry['generation'])}</Contents>"
        for entry in entries
    ]
    rows += [f"<CommonPrefixes>{tag('Prefix', folder)}</CommonPrefixes>" for folder in folders]
    response.write_file(f"<ListBucketResult>{''.join(rows)}</ListBucketResult>", "application/xml")


def or_not_found(route):
    def guarded(request, response, storage):
        try:
            route(request, response, storage)
        except NotFound:
            response.status = HTTPStatus.NOT_FOUND

    return guarded


class Handler(server.RequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def end_headers(self):
        super().end_headers()
        if self.command == "HEAD":  # the connection ends with each reply
            self.wfile.write = len


class Server(HTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    routes = {"GET": download, "PUT": upload, "POST": begin_or_complete, "DELETE": delete}
    server.HANDLERS = (
        *server.HANDLERS[:-1],  # the last is its own route for an object
        (rf"{BUCKET}/?$", {"GET": or_not_found(listing)}),
        (rf"{BUCKET}/(?P<object_id>.+)$", {m: or_not_found(route) for m, route in routes.items()}),
    )
    handler = partial(Handler, Storage(use_memory_fs=True))
    Server(("127.0.0.1", int(sys.argv[1])), handler).serve_forever()
