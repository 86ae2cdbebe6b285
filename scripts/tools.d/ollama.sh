installed() { have ollama; }

# Left to choose, the solver may take a CUDA build of several GB.
install_tool() { conda_install 'ollama=0.24.*=cpu*' ollama; }
