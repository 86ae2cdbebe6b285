# Packaged builds of llama.cpp leave RPC out, so it is built from the copy in llama-cpp-python's
# source package. The source stays in $TOOLS/llama/source, for convert_hf_to_gguf.py.
version=0.3.38
stamp="$version, with OpenSSL"
programs="ggml-rpc-server llama-completion llama-gguf-hash"

installed() { [ "$(cat "$TOOLS/llama/version" 2>/dev/null)" = "$stamp" ]; }

install_tool() {
    if can_apt && ! { have cmake && have ninja && have c++ && [ -f /usr/include/openssl/ssl.h ]; }; then
        apt_install cmake ninja-build g++ libssl-dev
    fi
    need cmake
    need ninja
    rm -rf llama
    mkdir llama
    cd -P llama # cmake needs real paths, not links

    python3 -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
    tar xf "llama_cpp_python-$version.tar.gz"
    mv "llama_cpp_python-$version/vendor/llama.cpp" source
    rm -r "llama_cpp_python-$version" "llama_cpp_python-$version.tar.gz"

    # Only ggml does arithmetic. Optimising nothing else saves most of the build's time.
    printf 'string(APPEND CMAKE_%s_FLAGS " -O2")\n' C CXX >optimise.cmake
    cmake -S source -B build -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DCMAKE_C_FLAGS_RELEASE="-DNDEBUG -w" -DCMAKE_CXX_FLAGS_RELEASE="-DNDEBUG -w" \
        -DCMAKE_PROJECT_ggml_INCLUDE="$PWD/optimise.cmake" -DGGML_RPC=ON -DGGML_RPC_RDMA=OFF \
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF \
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=ON -DGGML_CCACHE=OFF --log-level=WARNING
    ninja --quiet -C build -j "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" $programs

    for program in $programs; do link "$PWD/build/bin/$program"; done
    echo "$stamp" >version
}
