"""A real MinIO, and emulators of GCS and Azure.

A client that lacks credentials asks a cloud's metadata address for some. So each `env` here has
dummy credentials and a loopback endpoint, and turns that look-up off or points it at loopback.
"""

import base64
import importlib.util
import io
import json
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import urllib3

from tests.support.repos import as_bytes, as_dict
from tests.support.tools import Daemon, require

ACCESS_KEY, SECRET_KEY, REGION = "testaccess", "testsecret", "us-east-1"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", base64.b64encode(b"not a secret" * 4).decode()


def s3_env(url):
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": url,  # obstore does not read the line above
    }


def gcs_env(url):
    account = {"gcs_base_url": url, "disable_oauth": True}
    account |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    return {
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        "STORAGE_EMULATOR_HOST": url,
        "GCE_METADATA_HOST": url.removeprefix("http://"),
        "GCE_METADATA_IP": url.removeprefix("http://"),
    }


def azure_env(url):
    return {
        "AZURE_STORAGE_ACCOUNT_NAME": AZURE_ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
        "AZURE_STORAGE_ENDPOINT": f"{url}/{AZURE_ACCOUNT}",
        "IDENTITY_ENDPOINT": url,
    }


def request(method, url, **options):
    with urllib3.PoolManager(retries=False, timeout=30) as pool:
        return pool.request(method, url, **options)


@dataclass
class Bucket:
    server: "Minio | Gcs | Azurite"
    name: str

    def __post_init__(self):
        self.url = f"{self.server.scheme}://{self.name}"
        self.env = self.server.env
        self.server.create(self.name)

    def put(self, files, prefix=""):
        """Upload `files` (`{path: bytes or Path}`, or a folder) under `prefix`; returns its URL."""
        for path, content in as_dict(files).items():
            self.server.upload(self.name, f"{prefix}/{path}".lstrip("/"), content)
        return f"{self.url}/{prefix}".rstrip("/")

    def get(self, key):
        return self.server.download(self.name, key)


class Minio(Daemon):
    scheme = "s3"

    def __init__(self, folder, host=None):
        super().__init__(folder, host)
        self.env = s3_env(self.url)
        self._reached = host.reach(self.url) if host else self.url
        self.start()

    def start(self):
        options = ["--quiet", "--address", f"{self.ip}:{self.port}", "--certs-dir", "certs"]
        self.launch(
            [require("minio"), "server", *options, self.folder / "data"],
            MINIO_ROOT_USER=ACCESS_KEY,
            MINIO_ROOT_PASSWORD=SECRET_KEY,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_CALLHOME_ENABLE="off",
        )

    def is_ready(self):
        health = f"{self._reached}/minio/health/cluster"
        return super().is_ready() and request("GET", health).status == 200

    @cached_property
    def client(self):
        """A boto3 client."""
        import boto3
        from botocore.config import Config

        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
        return session.client("s3", endpoint_url=self._reached, config=Config(proxies={}))

    def create(self, bucket):
        self.client.create_bucket(Bucket=bucket)

    def upload(self, bucket, key, content):
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as body:
            self.client.put_object(Bucket=bucket, Key=key, Body=body)

    def download(self, bucket, key):
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def stop(self):
        if client := vars(self).pop("client", None):
            client.close()
        super().stop()


class Gcs(Daemon):
    """gcp-storage-emulator, with the additions in `gcs_xml`."""

    scheme = "gs"

    def __init__(self, folder):
        super().__init__(folder)
        self.env = gcs_env(self.url)
        self.start()

    def start(self):
        module = "gcp_storage_emulator"
        require(importlib.util.find_spec(module), f"{module} is not installed: run scripts/test")
        self.launch([sys.executable, "-P", Path(__file__).with_name("gcs_xml.py"), self.port])

    def _call(self, method, path, **options):
        reply = request(method, self.url + path, **options)
        assert reply.status == 200, (reply.status, reply.data)
        return reply.data

    def create(self, bucket):
        self._call("POST", "/storage/v1/b", json={"name": bucket})

    def upload(self, bucket, key, content):
        self._call("PUT", f"/{bucket}/{quote(key)}", body=as_bytes(content))

    def download(self, bucket, key):
        return self._call("GET", f"/download/storage/v1/b/{bucket}/o/{quote(key, '')}?alt=media")


class Azurite(Daemon):
    scheme = "az"

    def __init__(self, folder):
        super().__init__(folder)
        self.env = azure_env(self.url)
        self.start()

    def start(self):
        address = ["--blobHost", "127.0.0.1", "--blobPort", self.port]
        options = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "-s"]
        self.launch(
            [require("azurite-blob"), *address, *options],
            AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}",
        )

    def client(self):
        """A `BlobServiceClient`, to use in a `with` block."""
        from azure.storage.blob import BlobServiceClient

        credential = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
        endpoint = self.env["AZURE_STORAGE_ENDPOINT"]
        return BlobServiceClient(endpoint, credential, use_env_settings=False)

    def create(self, bucket):
        with self.client() as client:
            client.create_container(bucket)

    def upload(self, bucket, key, content):
        with self.client() as client:
            client.get_blob_client(bucket, key).upload_blob(as_bytes(content), overwrite=True)

    def download(self, bucket, key):
        with self.client() as client:
            return client.get_blob_client(bucket, key).download_blob().readall()
