# Debian's package would also set up and start a Prometheus server, so only promtool is unpacked.

installed() { have promtool; }

install_tool() {
    can_apt || { conda_install prometheus promtool; return; }
    rm -rf promtool
    mkdir promtool
    cd promtool
    apt-get update -qq
    # It is a package of its own from Debian 13.
    package=$(apt-cache show promtool >/dev/null 2>&1 && echo promtool || echo prometheus)
    apt-get download -qq -o APT::Sandbox::User=root "$package"
    dpkg-deb --fsys-tarfile ./*.deb | tar x --strip-components=3 ./usr/bin/promtool
    rm ./*.deb
    link "$PWD/promtool"
}
