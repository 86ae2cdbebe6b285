"""Environment variables, read as other tools read them: an empty one is not set."""

import os

BUNDLE_SETTINGS = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
USUAL_BUNDLE = ".preheat-usual.pem"
"""How the name of a bundle ends that `preheat run` has named where the user named none."""


def setting(*names: str) -> str:
    """The value of the first of these that is set."""
    return next((value for name in names if (value := os.environ.get(name, "").strip())), "")


def flag(*names: str) -> bool:
    return any(setting(name).lower() in ("1", "true", "yes", "on") for name in names)


def path_setting(*names: str) -> str:
    return os.path.expanduser(os.path.expandvars(setting(*names)))


def ca_folders() -> tuple[str, ...]:
    return tuple(filter(None, path_setting("SSL_CERT_DIR").split(os.pathsep)))


def ca_bundles() -> tuple[str, ...]:
    """The files and folders of certificates that the user trusts in place of the system's."""
    files = (it for it in map(path_setting, BUNDLE_SETTINGS) if not it.endswith(USUAL_BUNDLE))
    return tuple(dict.fromkeys(path for path in (*files, *ca_folders()) if path))
