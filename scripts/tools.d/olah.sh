# The serving benchmark's peer. It has an environment of its own, so that it pins nothing in ours.
installed() { have olah-cli; }

install_tool() {
    need python3
    python3 -m venv --clear "$TOOLS/olah"
    "$TOOLS/olah/bin/pip" install -q olah==0.5.4
    link "$TOOLS/olah/bin/olah-cli"
}
