"""Go templates made from Jinja ones. tests/clients has the real ollama run some."""

import jinja2
import pytest

from preheat._server.chat_template import chat_format
from tests.support import tools

SYSTEM = {"role": "system", "content": "Be {{ brief }}."}
QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
CHATS = [[QUESTION], [SYSTEM, QUESTION], [SYSTEM, QUESTION, ANSWER, QUESTION, ANSWER, QUESTION]]


def real_templates():
    folder = tools.LLAMA_SOURCE / "models" / "templates"
    tools.require(folder.is_dir(), "llama.cpp's source is not installed: run scripts/tools")
    return {path.stem: path.read_text() for path in folder.glob("*.jinja")}


def prompt_for(template, chat):
    parsed = jinja2.Template(template, trim_blocks=True, lstrip_blocks=True)
    return parsed.render(
        messages=chat, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
    )


def made_of(template, *, adds_bos=True):
    return chat_format(template, bos="<s>", eos="</s>", adds_bos=adds_bos)


@pytest.mark.parametrize(
    ("name", "stop", "text"),
    [
        ("meta-llama-Llama-3.2-3B-Instruct", "<|eot_id|>", "Today Date: {{ currentDate }}"),
        ("google-gemma-2-2b-it", "<end_of_turn>", "<start_of_turn>user\n{{ .System }}\n\n"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "</s>", "{{ if .System }}[INST]{{ .System }}"),
        ("openai-gpt-oss-120b", "<|return|>", "<|start|>assistant<|channel|>final<|message|>"),
        ("HuggingFaceTB-SmolLM3-3B", "<|im_end|>", "<|im_start|>assistant"),
        ("upstage-Solar-Open-100B", "", "<|end|>"),  # which ends its reasoning too
        ("GLM-4.6", "<|user|>", "[gMASK]<sop>"),
    ],
)
def test_real_templates(name, stop, text):
    made = made_of(real_templates()[name])
    assert made.stop == stop
    assert text in made.template


def test_the_first_token_is_left_to_a_tokenizer_that_adds_it():
    plain = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert "<s>" not in made_of(plain).template
    assert "{{ else }}<s>user: {{ end }}" in made_of(plain, adds_bos=False).template
    assert made_of(plain).stop == "user:"


def test_a_template_that_takes_only_parts():
    parts = "{% for m in messages %}[{{ m.role }}]{{ m.content[0].text }}[end]{% endfor %}"
    assert made_of(parts).stop == "[end]"


@pytest.mark.parametrize(
    "template",
    ["{% if", "{{ messages[-1].content }}", "{{ ''.__class__.__mro__ }}", "{{ 'a' * 10**10 }}"],
)
def test_templates_that_give_nothing(template):
    assert made_of(template) is None
