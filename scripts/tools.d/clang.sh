# tinygrad compiles its CPU kernels with clang.

installed() { have clang; }

install_tool() {
    if can_apt; then apt_install clang; else conda_install clang clang; fi
}
