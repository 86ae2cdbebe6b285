"""A real nginx: as a static web server, and as the hub."""

import json
import os
import ssl
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tests.support.repos import Commit, as_dict
from tests.support.tools import Daemon, require

CONFIG = """
{modules}
daemon off;
{user}
worker_processes {workers};
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    log_format counts escape=json
        '["$request_method", "$uri", "$http_range", $status, $body_bytes_sent]';
    access_log access.log counts;
    types {{ application/json json; }}
    default_type application/octet-stream;
    sendfile on;
    keepalive_requests 1000000;
    limit_rate {limit_rate};
    sendfile_max_chunk {chunk};
    server {{
        listen {ip}:{port} backlog=1024 {tls};
        root www;
        location = /.ready {{ access_log off; return 204; }}
        {locations}
    }}
}}
"""
ECHO_MODULE = Path("/usr/lib/nginx/modules/ngx_http_echo_module.so")  # in Debian's nginx-light


@dataclass
class Logged:
    method: str
    path: str
    range: str
    """The `Range` header as it was sent, or empty."""
    status: int
    sent: int


class Nginx(Daemon):
    """Serves the folder `root` at `url`. `limit_rate` is in bytes a second for each request.

    With `tls`, clients must trust `ca`, as `env` tells them to. Each reply waits `latency` seconds.
    With `upstream`, a URL, requests are passed on to it unchanged, and only counted here.
    """

    def __init__(
        self, folder, *, limit_rate=0, tls=False, workers=1, latency=0, upstream=None, host=None
    ):
        super().__init__(folder, host)
        require(not host or os.geteuid() == 0, "nginx on a bridge's host needs root")
        self.root = self.folder / "www"
        self.root.mkdir(exist_ok=True)
        self.env = {}
        self.ca = None
        self._settings = {"limit_rate": int(limit_rate), "workers": workers, "tls": ""}
        # nginx pauses after a chunk, so a reply's last one is free. With its default of 2 MB, short
        # ranges would get far more than the limit.
        self._settings["chunk"] = max(int(limit_rate) // 200, 1) if limit_rate else "2m"
        self._settings["modules"] = f"load_module {ECHO_MODULE};" if latency else ""
        self._locations = {}
        if latency:
            require(ECHO_MODULE.exists(), "delaying replies needs nginx's echo module")
            # Every request first waits for leave from a location that sleeps.
            self._route("/.wait", f"internal; echo_sleep {latency}; echo;")
            self._locations["all"] = "auth_request /.wait;"
        if upstream:
            unchanged = "proxy_set_header Host $http_host; proxy_buffering off;"
            self._route("/", f"proxy_pass {upstream}; {unchanged}", exact=False)
        if tls:
            self._make_certificate()
        self.start()

    def _make_certificate(self):
        import trustme

        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1", "localhost")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        self.ca = self.folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        self._settings["tls"] = "ssl; ssl_certificate server.pem; ssl_certificate_key server.pem"
        self.url = self.url.replace("http:", "https:")
        names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
        self.env |= dict.fromkeys(names, str(self.ca))

    def start(self):
        config = self.folder / "nginx.conf"
        config.write_text(
            CONFIG.format(
                # Under root, workers would run as nobody, who cannot read a temporary folder.
                user="user root;" if os.geteuid() == 0 else "",
                ip=self.ip,
                port=self.port,
                locations="\n".join(self._locations.values()),
                **self._settings,
            )
        )
        self.launch([require("nginx"), "-p", self.folder, "-c", config, "-e", "stderr"])

    def _route(self, path, directives, *, exact=True):
        self._locations[path] = f'location {"=" if exact else ""} "{path}" {{ {directives} }}'

    def put(self, files, prefix=""):
        """Serve `files` (`{path: bytes or Path}`, or a folder) under `prefix`; returns its URL."""
        for path, content in as_dict(files).items():
            target = self.root / prefix / path
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = self.folder / "draft"
            if isinstance(content, Path):
                draft.symlink_to(content.resolve())
            else:
                draft.write_bytes(content)
                # nginx's ETag is the size and the second of the last write, so it must move on.
                if target.exists():
                    later = max(target.stat().st_mtime + 1, draft.stat().st_mtime)
                    os.utime(draft, (later, later))
            draft.replace(target)
        return f"{self.url}/{quote(prefix)}".rstrip("/")

    @property
    def requests(self):
        """The access log."""
        # A worker logs a reply after sending it, but before it takes another request.
        context = self.ca and ssl.create_default_context(cafile=self.ca)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        url = self.bridged.reach(self.url) if self.bridged else self.url
        urllib.request.build_opener(*handlers).open(f"{url}/.ready", timeout=30).close()
        lines = (self.folder / "access.log").read_bytes().splitlines()
        return [Logged(*json.loads(line)) for line in lines]

    def sent(self, suffix=""):
        return sum(request.sent for request in self.requests if request.path.endswith(suffix))

    def reset(self):
        """Count from zero again."""
        if self.requests:
            os.truncate(self.folder / "access.log", 0)


class NginxHub(Nginx):
    """The hub's read routes as static files: no faults, but as fast as a server gets."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.env["HF_ENDPOINT"] = self.url
        self._commits = 0

    def add(self, repo, files, branch="main"):
        """Commit exactly these files, and return the hash. nginx restarts on the same port."""
        self._commits += 1
        files = as_dict(files)
        commit = Commit.make(repo, files, self._commits)
        api = f"api/models/{repo}"
        headers = {}
        for path, blob in commit.blobs.items():
            commit.rows[path], headers[path] = self._describe(commit, blob)
        info, tree = json.dumps(commit.info()).encode(), json.dumps(commit.tree()).encode()
        for revision in (branch, commit.sha):
            self.put({f"revision/{revision}": info, f"tree/{revision}": tree}, api)
        self.put(files, f"{repo}/{commit.sha}")
        self._route("/api/", "default_type application/json;", exact=False)
        self._route(f"/{api}", f"rewrite ^ /{api}/revision/main;")
        for revision in (branch, commit.sha):
            for path in commit.blobs:
                self._route(
                    f"/{repo}/resolve/{revision}/{path}",
                    f'alias "{self.root / repo / commit.sha / path}"; etag off;'
                    + self._headers(headers[path]),
                )
        self.stop()
        self.start()
        return commit.sha

    def _describe(self, commit, blob):
        """A file's row in the listing, and the headers that it is served with."""
        return commit.rows[blob.path], {"ETag": blob.etag, "X-Repo-Commit": commit.sha}

    @staticmethod
    def _headers(headers):
        return " ".join(f"add_header {name} '{value}';" for name, value in headers.items())


class Site:
    """One folder of a running nginx."""

    def __init__(self, server, name):
        self.server = server
        self.name = name
        self.url = f"{server.url}/{name}"
        self.root = server.root / name
        self.env = server.env
        self.sent, self.reset = server.sent, server.reset
        self.root.mkdir()

    def put(self, files, prefix=""):
        return self.server.put(files, f"{self.name}/{prefix}")

    @property
    def requests(self):
        return self.server.requests
