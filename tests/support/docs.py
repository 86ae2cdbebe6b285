"""The manual's examples, for tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page, language="python"):
    """The fenced blocks of one language in a page, such as `docs/reference/cache.md`."""
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
