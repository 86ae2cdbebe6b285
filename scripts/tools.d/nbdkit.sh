# The benchmarks' slow disk. Only root on Linux can make one.
installed() { { have nbdkit && have nbdfuse && have fusermount3; } || ! can_apt; }

install_tool() { apt_install nbdkit libnbd-bin fuse3; }
