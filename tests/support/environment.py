"""An environment that holds none of the user's settings, and leads nowhere but to loopback."""

from tests.support.buckets import azure_env, gcs_env, s3_env

SETTINGS = ("PREHEAT_", "HF_", "HUGGING", "TRANSFORMERS_", "LLAMA_", "XDG_")
CLOUDS = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_", "IDENTITY_", "RUNAI_")
TERMINAL = ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "LINES", "TTY_", "GITHUB_ACTIONS", "PY_COLORS")
ROUTE_TO_HUB = (
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
)


def isolated(environ, folder, nowhere, *, real_hub=False):
    """`environ` with every home in `folder`, and every endpoint at `nowhere`, a closed port.

    With `real_hub`, the way to the hub is left as it is.
    """

    def stays(name):
        if name in ROUTE_TO_HUB or name.lower().endswith("_proxy"):
            return real_hub
        return not name.startswith(SETTINGS + CLOUDS + TERMINAL)

    home = folder / "home"
    return {
        **{name: value for name, value in environ.items() if stays(name)},
        **({} if real_hub else {"HF_ENDPOINT": nowhere}),
        **s3_env(nowhere),
        **gcs_env(nowhere),
        **azure_env(nowhere),
        "HOME": str(home),
        "PREHEAT_CACHE": str(folder / "preheat-cache"),
        "HF_HOME": str(home / "huggingface"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "DISABLE_SAFETENSORS_CONVERSION": "1",
        "AWS_CONFIG_FILE": str(home / ".aws" / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / ".aws" / "credentials"),
    }
