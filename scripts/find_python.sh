#!/bin/sh
# Print the path of a supported Python interpreter. If $PYTHON is set, it is the only candidate.
if [ -n "$PYTHON" ]; then
    set -- "$PYTHON"
else
    # 3.14 comes first, because nutpie and h5py have no builds for later ones yet.
    set -- python3.14 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.14*/bin/python python3 python
fi
for candidate in "$@"; do
    "$candidate" -c 'import sys; sys.version_info >= (3, 14) or sys.exit(1); print(sys.executable)' \
        2>/dev/null && exit 0
done
echo "bmc_pymc needs Python 3.14 and found none: install it, or set PYTHON to its path." >&2
exit 1
