installed() { have minio; }

install_tool() { conda_install minio-server minio; }
