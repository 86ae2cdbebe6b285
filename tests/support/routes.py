"""What the stand-in hub answers when nothing is wrong."""

import json
import re
from dataclasses import dataclass, field
from email.utils import formatdate, parsedate_to_datetime
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from tests.support.repos import Commit
from tests.support.wire import Reply

REPO = r"(?P<repo>(?:kernels/)?[^/]+(?:/[^/]+)??)"
API = rf"/api/(?:models/|(?=kernels/)){REPO}"


@dataclass
class Repo:
    revisions: dict[str, Commit] = field(default_factory=dict)
    """By branch and by hash."""
    plain: str = "main"
    """The branch that the plain web server follows."""
    gated: str | None = None
    private: str | None = None


class Refusal(Exception):
    def __init__(self, status, code, message, headers=()):
        headers = {"X-Error-Code": code, "X-Error-Message": quote(message, " ."), **dict(headers)}
        self.reply = Reply.json({"error": message}, status, headers)


def answer(hub, request):
    # Matched before decoding, as a revision may hold an encoded slash.
    path = urlsplit(request.target).path
    for port, methods, pattern, route in ROUTES:
        match = re.fullmatch(pattern, path)
        if match and port == request.port and request.method in methods:
            parts = {name: unquote(part) for name, part in match.groupdict().items() if part}
            try:
                return route(hub, request, **parts)
            except Refusal as refusal:
                return refusal.reply
    return Reply.json({"error": "There is no such route."}, 404)


def token(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def find_commit(hub, request, name, revision):
    repo = hub.repos.get(name)
    if not repo or repo.private not in (None, token(request)):
        # The hub tells no stranger whether a private repo exists.
        raise Refusal(404 if token(request) else 401, "RepoNotFound", "Repository not found.")
    if revision not in repo.revisions:
        raise Refusal(404, "RevisionNotFound", f"Invalid rev id {revision}")
    return repo.revisions[revision]


def no_entry(commit):
    return Refusal(404, "EntryNotFound", "Entry not found.", {"X-Repo-Commit": commit.sha})


def is_on(request, option):
    return request.query.get(option, "").lower() in ("true", "1")


def model_info(hub, request, repo, revision="main"):
    info = find_commit(hub, request, repo, revision).info(sizes=is_on(request, "blobs"))
    access = hub.repos[repo]
    return Reply.json(info | {"private": bool(access.private), "gated": access.gated and "auto"})


def tree(hub, request, repo, revision, path=""):
    commit = find_commit(hub, request, repo, revision)
    rows = commit.tree(path.strip("/"), recursive=is_on(request, "recursive"))
    if path and not rows:
        raise no_entry(commit)
    start = int(request.query.get("cursor", 0))
    end = start + (hub.page_size or len(rows))
    reply = Reply.json(rows[start:end])
    if end < len(rows):
        url = hub.url + urlsplit(request.target).path
        reply.headers["Link"] = f'<{url}?{urlencode(request.query | {"cursor": end})}>; rel="next"'
    return reply


def paths_info(hub, request, repo, revision):
    rows = find_commit(hub, request, repo, revision).rows
    is_json = "json" in request.headers.get("Content-Type", "")
    form = json.loads(request.body) if is_json else parse_qs(request.body.decode())
    return Reply.json([rows[path] for path in form.get("paths", []) if path in rows])


def refs(hub, request, repo):
    find_commit(hub, request, repo, "main")
    branches = [
        {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit.sha}
        for name, commit in hub.repos[repo].revisions.items()
        if name != commit.sha
    ]
    return Reply.json({"branches": branches, "tags": [], "converts": []})


def auth_check(hub, request, repo, revision="main"):
    find_commit(hub, request, repo, revision)
    if hub.repos[repo].gated not in (None, token(request)):
        message = f"Access to model {repo} is restricted."
        raise Refusal(403 if token(request) else 401, "GatedRepo", message)
    return Reply(200, {"Content-Type": "text/plain"}, b"OK")


def resolve(hub, request, repo, revision, path):
    commit = find_commit(hub, request, repo, revision)
    auth_check(hub, request, repo, revision)
    if not (blob := commit.blobs.get(path)):
        raise no_entry(commit)
    request.file = path
    headers = {"X-Repo-Commit": commit.sha}
    if blob.lfs:
        headers |= {"X-Linked-Etag": blob.etag, "X-Linked-Size": str(blob.size)}
    if blob.lfs and hub.redirect:
        link = f"{hub.cdn_url}/{repo}/signed/{commit.sha}/{quote(path)}?Signature={hub.signature}"
        return Reply(302, headers | {"Location": link})
    return Reply.file(request, blob, headers | {"ETag": blob.etag})


def signed(hub, request, repo, revision, path):
    blob = hub.repos[repo].revisions[revision].blobs[path]
    request.file = path
    if request.query.get("Signature") != hub.signature:
        body = b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>"
        return Reply(403, {"Content-Type": "application/xml"}, body)
    # A CDN's ETag is its own, and is not the file's SHA-256.
    return Reply.file(request, blob, {"ETag": f'"{blob.sha256[::-2]}-1"'})


def plain(hub, request, repo, path=""):
    found = hub.repos.get(repo)
    blob = found and found.revisions[found.plain].blobs.get(path)
    if not blob:
        return Reply(404, {"Content-Type": "text/html"}, b"<html><body>Not Found</body></html>")
    request.file = path
    etag, date = f'"{blob.modified:x}-{blob.size:x}"', formatdate(blob.modified, usegmt=True)
    asked, headers = request.headers, {"ETag": etag, "Last-Modified": date}
    if "If-Match" in asked:
        changed = not {etag, "*"} & {tag.strip() for tag in asked["If-Match"].split(",")}
    else:
        since = parsedate_to_datetime(asked.get("If-Unmodified-Since", date))
        changed = since.timestamp() < blob.modified
    if changed:
        return Reply(412, headers)
    if asked.get("If-None-Match") == etag:
        return Reply(304, headers)
    return Reply.file(request, blob, headers, ranges=asked.get("If-Range", etag) in (etag, date))


READ = ("GET", "HEAD")
ROUTES = [
    ("hub", READ, rf"{API}/tree/(?P<revision>[^/]+)(?:/(?P<path>.*))?", tree),
    ("hub", ("POST",), rf"{API}/paths-info/(?P<revision>[^/]+)", paths_info),
    ("hub", READ, rf"{API}/refs", refs),
    ("hub", READ, rf"{API}/auth-check", auth_check),
    ("hub", READ, rf"{API}(?:/revision/(?P<revision>[^/]+))?", model_info),
    ("hub", READ, rf"/plain/{REPO}/files(?:/(?P<path>.*))?", plain),
    ("hub", READ, rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", resolve),
    ("cdn", READ, rf"/{REPO}/signed/(?P<revision>[^/]+)/(?P<path>.+)", signed),
]
