import json
import subprocess
import sys

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [f"w{number}" for number in range(256)]


def tokenizer_files():
    """A word for each of the 256 tokens of the tiny models."""
    vocab = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w255"}
    return {
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def with_config(files, **changes):
    config = json.loads(files["config.json"]) | changes
    return files | {"config.json": json.dumps(config).encode()}


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
