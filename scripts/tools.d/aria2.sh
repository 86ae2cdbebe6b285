installed() { have aria2c; }

install_tool() {
    if can_apt; then apt_install aria2; else conda_install aria2 aria2c; fi
}
