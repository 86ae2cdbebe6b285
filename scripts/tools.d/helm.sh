installed() { have helm; }

install_tool() { conda_install kubernetes-helm helm; }
