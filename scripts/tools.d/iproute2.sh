# ip and tc, for the benchmarks' network namespaces. Only root on Linux can make those.
installed() { { have ip && have tc; } || ! can_apt; }

install_tool() { apt_install iproute2; }
