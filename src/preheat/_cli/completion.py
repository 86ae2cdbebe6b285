"""`preheat completion`: each shell's script, and the answers that the script asks for.

Typer's own completion cuts a word at each `:` in bash, so it cannot complete a source, and in zsh
it evaluates what it prints, which would run a model's name.
"""

import contextlib
import re
import shlex
from typing import Annotated, Any

import typer

from preheat._cache import core_of
from preheat._cli import COMMANDS, build
from preheat._errors import Error, UsageError
from preheat._units import shown

# Each gives the line up to the cursor, and completes files if it is offered nothing.
_SCRIPTS = {
    "bash": r"""
_preheat() {
    local offer
    COMPREPLY=()
    while IFS= read -r offer; do
        COMPREPLY+=("$offer")
    done < <(preheat completion bash -- "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
}
complete -o default -F _preheat preheat
""",
    "zsh": r"""
#compdef preheat
_preheat() {
    local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
    local -a offers
    offers=(${(f)"$(preheat completion zsh -- "$line" 2>/dev/null)"})
    _describe preheat offers || _files
}
if [[ $funcstack[1] == _preheat ]]; then _preheat; else compdef _preheat preheat; fi
""",
    "fish": r"""
function __preheat
    preheat completion fish -- (commandline -cp | string collect) 2>/dev/null
    or __fish_complete_path (commandline -ct)
end
complete -c preheat -f -a '(__preheat)'
""",
}


def completion(
    shell: Annotated[str, typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
    line: Annotated[str | None, typer.Argument(hidden=True, metavar="")] = None,
    replaced: Annotated[str, typer.Argument(hidden=True, metavar="")] = "",
) -> None:
    """Print the script with which a shell completes commands, flags and cached models.

    \b
    preheat completion bash >> ~/.bashrc
    preheat completion zsh >> ~/.zshrc
    preheat completion fish > ~/.config/fish/completions/preheat.fish
    """
    if shell not in _SCRIPTS:
        raise UsageError(f"There is no script for {shown(shell)}. Give bash, zsh or fish.")
    if line is None:
        return print(_SCRIPTS[shell].strip())
    (*before, word), quote = _words(line)
    found = {
        offer: about
        for offer, about in _offers(before[1:], word).items()
        if offer.startswith(word) and offer.isprintable()
    }
    # Bash replaces only what follows the word's last `:` or `=`, or its open quote.
    kept = len(word) - len(_words(quote + replaced)[0][-1])
    for offer, about in found.items():
        if shell == "bash":
            print(_for_bash(offer[kept:], quote))
        elif shell == "zsh":
            print(re.sub(r"[:\\]", r"\\\g<0>", offer) + (about and f":{about}"))
        else:
            print(f"{offer}\t{about}")
    raise typer.Exit(0 if found else 1)


def _words(line: str) -> tuple[list[str], str]:
    """The words, of which the last is unfinished and may be empty, and the quote that is open."""
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *before, last = shlex.split(f"{line}x{quote}")
            return [*before, last[:-1]], quote
    return [""], ""


def _for_bash(text: str, quote: str) -> str:
    """Bash puts it on the line as it is."""
    if quote == "'":
        return text.replace("'", r"'\''")
    if quote:
        return re.sub(r'["$`\\]', r"\\\g<0>", text).replace("!", r'"\!"')
    return re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", text)


def _offers(before: list[str], word: str) -> dict[str, str]:
    """What may follow `preheat` and these words, each with its help."""
    if not before and not word.startswith("-"):
        return {name: command.summary for name, command in COMMANDS.items()}
    if "--" in before:  # the rest is another program's
        return {}
    command: Any = typer.main.get_command(build([it for it in before[:1] if it in COMMANDS]))
    while before and hasattr(command, "commands"):
        if (command := command.commands.get(before.pop(0))) is None:
            return {}
    options = {flag: it for it in command.params for flag in it.opts if flag.startswith("-")}
    arguments = [it for it in command.params if it.param_type_name == "argument"]
    takes_value = {flag for flag, option in options.items() if not option.is_flag}
    if before and before[-1] in takes_value:
        return {}
    if word.startswith("-"):
        flags = {flag: it.help or "" for flag, it in options.items() if flag.startswith("--")}
        return flags | {"--help": "Show its help."}
    if hasattr(command, "commands"):
        return {name: inner.short_help for name, inner in command.commands.items()}
    given = sum(
        not it.startswith("-") and previous not in takes_value
        for previous, it in zip(["", *before], before, strict=False)
    )
    metavars = [it.metavar for index, it in enumerate(arguments) if index == given or it.nargs < 0]
    if metavars[:1] == ["SHELL"]:
        return dict.fromkeys(_SCRIPTS, "")
    return dict.fromkeys(_cached(word), "") if metavars and "SOURCE" in metavars[0] else {}


def _cached(word: str) -> list[str]:
    """A model of the hub's is also offered without `hf://`, once the word has begun so."""
    with contextlib.suppress(Error):
        sources = sorted(record.source for record in core_of().catalog.models())
        return [it if it.startswith(word) else it.removeprefix("hf://") for it in sources]
    return []
