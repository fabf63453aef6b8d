#!/usr/bin/env bash
# Install a wheel and a git URL of HEAD outside the checkout, and run the demo from each.
# With "lowest" or "newest", run the tests on those versions of the dependencies instead.
# PYTHON selects the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
project_directory=$PWD
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
"$(sh scripts/find_python.sh)" -m venv "$temporary_directory/venv"
python=$temporary_directory/venv/bin/python
install_packages() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }
cd "$temporary_directory"

if [ $# -eq 0 ]; then
    git clone --quiet "$project_directory" clone
    "$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
    for source in wheels/*.whl "git+file://$project_directory"; do
        install_packages "$source"
        "$python" -m bmc_pymc
        "$python" -m pip uninstall --quiet --yes bmc_pymc
    done
else
    touch version_constraints.txt
    if [ "$1" = lowest ]; then
        grep -oE '"[a-z0-9-]+>=[0-9.]+' "$project_directory/pyproject.toml" \
            | tr -d '"' | sed 's/>=/==/' > version_constraints.txt
    fi
    install_packages --constraint version_constraints.txt "${project_directory}[dev]"
    cd "$project_directory"
    OMP_NUM_THREADS=1 "$python" -m pytest --quiet --numprocesses=auto -m "not docs and not broad and not long"
fi
