installed() { have nginx; }

install_tool() {
    if can_apt; then apt_install nginx-light; else conda_install nginx nginx; fi
}
