"""The real servers, in one place. Each takes a folder, starts at once, and ends with `with`."""

from tests.support.buckets import Azurite, Bucket, Gcs, Minio
from tests.support.nginx import Nginx, NginxHub, Site
from tests.support.tools import LLAMA_SOURCE, TOOLS, Daemon, find, free_port, missing, require

__all__ = [
    "LLAMA_SOURCE",
    "TOOLS",
    "Azurite",
    "Bucket",
    "Daemon",
    "Gcs",
    "Minio",
    "Nginx",
    "NginxHub",
    "Site",
    "find",
    "free_port",
    "missing",
    "require",
]
