installed() { have kube-apiserver && have kube-controller-manager; }

install_tool() { conda_install kubernetes-server kube-apiserver kube-controller-manager; }
