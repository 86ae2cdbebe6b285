installed() { have azurite-blob; }

install_tool() {
    need npm
    npm install --prefix "$TOOLS/azurite" --ignore-scripts --no-audit --no-fund --loglevel=error \
        azurite@3
    link "$TOOLS/azurite/node_modules/.bin/azurite-blob"
}
