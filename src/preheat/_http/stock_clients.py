"""What the hub's stock clients are known to do. The server and `preheat run` both answer them."""

import re

MOST_WITHOUT_XET = 50_000_000_000
"""huggingface_hub refuses a larger file by the plain route."""

SKIPS_INTERIM = re.compile(r"python|curl|wget|aria2|llama|preheat", re.IGNORECASE)
"""The User-Agents that pass over a `100 Continue`, which so can keep them waiting."""
