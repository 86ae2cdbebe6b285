# The browser tests load the package's lib/index.js, which has no imports of its own.
version=0.2.86

installed() {
    grep -qs "\"version\": \"$version\"" "$TOOLS/webllm/node_modules/@mlc-ai/web-llm/package.json"
}

install_tool() {
    need npm
    npm install --prefix "$TOOLS/webllm" --ignore-scripts --no-audit --no-fund --loglevel=error \
        "@mlc-ai/web-llm@$version"
}
