#!/usr/bin/env bash
# Packs tests and programs for a GPU host that has no Go: scripts/bundle.sh [PACKAGE...]
# The archive is a copy of the tree, with each test binary in its package's folder and the programs in bin/.
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- ./...

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
tree=$stage/safednn-gpu
mkdir -p "$tree/bin" dist
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$tree"
cp scripts/run-tests "$tree"

module=$(go list -m)
go list -f '{{if eq .Name "main"}}{{.ImportPath}}{{end}}' "$@" | xargs -r go build -ldflags='-s -w' -o "$tree/bin/"
go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' "$@" | sed "s|^$module|.|" |
	xargs -r -P "$(nproc)" -I{} go test -c -vet=off -ldflags='-s -w' -o "$tree/{}/" {}

# The binaries share most of their code. A dictionary that spans several finds it, once the x86 filter has made
# their calls alike.
tar -c --sort=name -C "$stage" safednn-gpu | xz --threads=1 --x86 --lzma2=preset=1,dict=64MiB,nice=64 >dist/safednn-gpu.tar.xz
du -h dist/safednn-gpu.tar.xz
echo 'On the host: python3 -m tarfile -e safednn-gpu.tar.xz . && safednn-gpu/run-tests'
