#!/usr/bin/env bash
# Builds dist/ from src/. With --check it lints the source, and fails if dist/ was built from another.
# scripts/install-test-tools.sh installs the tools and the libraries.
set -euo pipefail
cd "$(dirname "$0")"
tools=$HOME/.cache/cairn/tools
export CONDA_PREFIX=$tools/conda PATH=$tools/conda/bin:$PATH
ln -sfn "$tools/node_modules" node_modules

# The libraries are Debian's, whose versions differ between its releases. So a digest is compared, and not the bundle.
digest=$(find src build.sh -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c-16)
banner="/* Built by \`make console\` from the source $digest. NOTICE has the libraries' licences. */"

if [[ ${1:-} == --check ]]; then
    biome ci --error-on-warnings
    tsc
    [[ $(head -1 dist/console.js) == "$banner" ]] || { echo "the console's dist/ is out of date; run \`make console\`" >&2 && exit 1; }
else
    esbuild console=src/main.tsx --outdir=dist --bundle --minify --format=esm --target=es2022,safari16.4 \
        --preserve-symlinks --legal-comments=none --log-level=warning --banner:js="$banner"
fi
