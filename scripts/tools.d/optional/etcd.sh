installed() { have etcd; }

install_tool() { conda_install etcd etcd; }
