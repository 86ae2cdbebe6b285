"""Renders a model's chat template for sample conversations: JSON in, JSON out.

The template is a stranger's program, so this is a script, run in a process of its own, with
limits. It imports nothing of Preheat's.
"""

import contextlib
import json
import re
import resource
import sys
from typing import Any, NoReturn

_LIMITS = {resource.RLIMIT_CPU: 5, resource.RLIMIT_AS: 512 << 20, resource.RLIMIT_CORE: 0}
_LONGEST = 100_000  # characters; default system prompts reach a few thousand


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def render(template: str, values: dict[str, Any], date: str, samples: list[Any]) -> list[str]:
    """As transformers would. A sample that the template refuses gives an empty text."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals.update(values, raise_exception=_refuse, strftime_now=lambda _: date)
    # This tag only marks text for a trainer.
    parsed = jinja.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template))
    texts = [""] * len(samples)
    for index, sample in enumerate(samples):
        with contextlib.suppress(Exception):
            if len(text := parsed.render(sample)) <= _LONGEST:
                texts[index] = text
    return texts


if __name__ == "__main__":
    for kind, most in _LIMITS.items():
        with contextlib.suppress(OSError, ValueError):  # macOS does not limit memory
            resource.setrlimit(kind, (most, most))
    json.dump(render(**json.load(sys.stdin)), sys.stdout)
