"""What the hub's API says of a model, from a snapshot: for when the hub itself cannot say."""

from preheat._manifest import File
from preheat._origins.base import folders_of
from preheat._origins.hub_cache import blob_name
from preheat._run.models import FoundModel

Json = dict[str, object]
_POINTER = 135  # the size of an LFS pointer, which clients want and do not use


def information(found: FoundModel) -> Json:
    siblings = [{"rfilename": path, "size": file.size} for path, file in found.files.items()]
    repo, commit = found.source.repo, found.snapshot.revision
    return {"id": repo, "modelId": repo, "sha": commit, "tags": [], "siblings": siblings}


def refs(found: FoundModel) -> Json:
    main = {"name": "main", "ref": "refs/heads/main", "targetCommit": found.snapshot.revision}
    return {"branches": [main], "tags": [], "converts": [], "pullRequests": []}


def tree(found: FoundModel, folder: str, *, recursive: bool) -> list[Json]:
    inside = f"{folder}/" if folder else ""
    paths = [
        path
        for path in sorted({*found.files, *folders_of(found.files)})
        if path.startswith(inside) and (recursive or "/" not in path.removeprefix(inside))
    ]
    directory: Json = {"type": "directory", "size": 0, "oid": found.snapshot.revision}
    return [
        {"path": it} | (_row(found.files[it]) if it in found.files else directory) for it in paths
    ]


def _row(file: File) -> Json:
    row: Json = {"type": "file", "size": file.size, "oid": file.blob}
    if file.checksum.startswith("sha256:"):
        row["lfs"] = {"oid": blob_name(file), "size": file.size, "pointerSize": _POINTER}
    return row
