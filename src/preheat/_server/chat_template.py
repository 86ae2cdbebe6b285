"""A model's chat template, which is in Jinja, as the Go template that ollama wants.

Nothing is translated. The template is run on sample conversations, and the text that it puts
around each message is read off. That covers chat, and leaves out tools.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

# Templates may trim, quote or escape a message, which leaves plain letters as they are.
_SYSTEM, _USER, _ANSWER, _NEXT, _THOUGHT, _DATE = (f"Qx{name}xQ" for name in "SUANTD")
_ROLES = {_SYSTEM: "system", _USER: "user", _ANSWER: "assistant", _NEXT: "user"}
_SAMPLES = ((_USER,), (_SYSTEM, _USER), (_USER, _ANSWER), (_USER, _ANSWER, _NEXT))
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PATIENCE = 60.0  # it has 5 s of CPU

_GO = (
    "{{ if .System }}<before_system>{{ .System }}<after_system>{{ else }}<opening>{{ end }}"
    "{{ $answered := false }}{{ range .Messages }}"
    '{{ if eq .Role "assistant" }}{{ if not $answered }}<before_answer>{{ end }}'
    "{{ .Content }}{{ $answered = true }}"
    '{{ else if ne .Role "system" }}{{ if $answered }}<after_answer>{{ end }}'
    "{{ .Content }}{{ $answered = false }}{{ end }}"
    "{{ end }}{{ if not $answered }}<prompt>{{ end }}"
)


class ChatFormat(NamedTuple):
    """How ollama is to put a conversation to a model, and the text that ends an answer."""

    template: str
    stop: str


def chat_format(template: str, *, bos: str, eos: str, adds_bos: bool) -> ChatFormat | None:
    """None if the template does not run, or drops messages. This blocks."""
    samples = [
        {
            "messages": [
                {"role": _ROLES[it], "content": [{"type": "text", "text": it}] if in_parts else it}
                for it in sample
            ],
            "add_generation_prompt": sample[-1] != _ANSWER,
        }
        for in_parts in (False, True)  # those of vision models may take nothing but parts
        for sample in _SAMPLES
    ]
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
    turns = {"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER, **thought}
    samples.append({"messages": turns})
    values = {"bos_token": bos, "eos_token": eos}
    texts = _render({"template": template, "values": values, "date": _DATE, "samples": samples})
    texts = [text.removeprefix(bos) if adds_bos else text for text in texts]
    found = read_format(texts[: len(_SAMPLES)]) or read_format(texts[len(_SAMPLES) : -1])
    # What also ends the model's reasoning would stop it short of its answer.
    if found and found.stop in texts[-1].partition(_THOUGHT)[2].partition(_ANSWER)[0]:
        return found._replace(stop="")
    return found


def _render(job: dict[str, object]) -> list[str]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("chat_probe.py")],
            input=json.dumps(job).encode(),
            env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},  # and no credential
            capture_output=True,
            timeout=_PATIENCE,
        )
        return msgspec.json.decode(done.stdout, type=list[str])
    except (subprocess.TimeoutExpired, msgspec.DecodeError):
        return []


def read_format(texts: list[str]) -> ChatFormat | None:
    """From what a template made of each sample."""
    if len(texts) != len(_SAMPLES):
        return None
    alone, with_system, answered, continued = map(_around, texts, _SAMPLES)
    if not (alone and continued):
        return None
    # A model that takes no system message is given it at the start of the user's.
    before_system, after_system, _ = with_system or (alone[0], "\n\n", "")
    parts = {
        "before_system": before_system,
        "after_system": after_system,
        "opening": alone[0],
        "before_answer": continued[1],
        "after_answer": continued[2],
        "prompt": alone[1],
    }
    template = re.sub(r"<(\w+)>", lambda found: _as_text(parts[found[1]]), _GO)
    ending = (answered[2].strip() if answered else "") or continued[2].strip()
    token = _SPECIAL_TOKEN.match(ending)
    return ChatFormat(template, token[0] if token else ending.partition("\n")[0])


def _around(text: str, messages: tuple[str, ...]) -> list[str] | None:
    """What comes before, between and after these, if each is there once, in order."""
    pieces = re.split(f"({'|'.join(_ROLES)})", text)
    return pieces[::2] if tuple(pieces[1::2]) == messages else None


def _as_text(text: str) -> str:
    return text.replace("{", '{{ "{" }}').replace(_DATE, "{{ currentDate }}")
