#!/bin/sh
# Installs the lowest declared version of each dependency, or the newest, and runs the tests there.
# Usage: versions.sh lowest-direct|highest FOLDER [pytest's arguments]. The folder is kept for the next run.
set -eu
resolution=$1 env=$2
shift 2
[ -d "$env" ] || "${UV:-uv}" venv --quiet --python "${PYTHON:-python3}" "$env"

install() { # three of lm-eval's dependencies have no wheel
    "${UV:-uv}" pip install --quiet --python "$env" --exact --upgrade --resolution "$resolution" --only-binary :all: \
        --no-binary rouge-score --no-binary sqlitedict --no-binary word2number \
        --no-binary twinops --requirements pyproject.toml --editable . "$@"
}

# The peers' kernels need a GPU, and they raise the lowest transformers. So they are only imported, and then removed.
install --all-extras
"$env/bin/python" -c "import fla.ops, liger_kernel.ops, matplotlib.pyplot"
install --extra dev --extra wandb
"${UV:-uv}" pip freeze --quiet --python "$env" --exclude-editable | xargs
if [ "$resolution" = lowest-direct ]; then # the lowest Triton's interpreter cannot run the kernels
    set -- --deselect tests/fast/test_kernels.py::test_every_kernel_in_the_interpreter "$@"
fi
"$env/bin/python" -m pytest -m "not slow" "$@"
