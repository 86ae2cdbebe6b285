installed() { have chromium; }

install_tool() {
    if ! can_apt; then
        echo "error: install Chromium with your system's package manager, as \`chromium\` on PATH." >&2
        exit 1
    fi
    apt_install chromium fonts-dejavu-core
}
