# Sourced by the scripts beside it: unpacks the programs into bin/, and picks the GPU by default.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
mkdir -p bin
[ bin/unpacked -nt programs.tar.xz ] || { tar -C bin -xJf programs.tar.xz && touch bin/unpacked; }
export LATENS_DEVICE=${LATENS_DEVICE:-cuda}
