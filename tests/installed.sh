#!/bin/sh
# Installs a wheel, or the pip requirement that is given, into a new environment. Then it trains and checks in a folder
# whose own files have the names of twinops' top folders.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/env"
if [ $# -eq 0 ]; then
    mkdir "$work/source"
    cp -RP pyproject.toml README.md LICENSE twinops reference fast parity models train "$work/source"
    "$work/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
    set -- "$work"/twinops-*.whl
fi
"$work/env/bin/pip" install --quiet --no-compile "${TORCH:-torch}" "$1"

mkdir -p "$work/project/models"
cd "$work/project"
for file in train.py models/__init__.py fast.py reference.py parity.py; do
    echo "raise SystemExit('twinops imported $file from the working directory')" > "$file"
done
export TWINOPS_CACHE="$work/cache"
unset PYTHONPATH
"$work/env/bin/twinops" train --steps 2 --sequence-length 16 --ops reference --set sample.tokens=4 --out run
"$work/env/bin/python" -m twinops check rms_norm --shape 2x3x16 --dtype fp32 --jobs 1 --html report.html
