# What Preheat asks on macOS, to learn who is at the other end of a connection.
installed() { have lsof; }

install_tool() {
    if can_apt; then apt_install lsof; else conda_install lsof lsof; fi
}
