installed() { have kubectl; }

install_tool() { conda_install kubernetes-client kubectl; }
