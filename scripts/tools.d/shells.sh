# zsh and fish, for the tests of completion.
installed() { have zsh && have fish; }

install_tool() {
    if can_apt; then apt_install zsh fish; else conda_install zsh zsh && conda_install fish fish; fi
}
