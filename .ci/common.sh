# Sourced by every script in this directory. The scripts require x86-64 Debian, root and micromamba.
set -euo pipefail
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# The outermost script creates this directory. Its jobs share the environments and caches in it.
if [[ ! -v FASTDROP_CI_DIRECTORY ]]; then
    export FASTDROP_CI_DIRECTORY
    FASTDROP_CI_DIRECTORY=$(mktemp -d)
    trap 'rm -rf "$FASTDROP_CI_DIRECTORY"' EXIT
fi
work_directory=$FASTDROP_CI_DIRECTORY

export CCACHE_DIR=$work_directory/ccache PIP_ROOT_USER_ACTION=ignore PIP_QUIET=1
export OMP_WAIT_POLICY=passive     # Two jobs run at a time, so idle threads must not spin.
export TORCHINDUCTOR_VEC_ISA_OK=1  # Skips Inductor's trial compilation of each instruction set.
export TORCHINDUCTOR_COMPILE_THREADS=1
unset PYTHONDONTWRITEBYTECODE      # Otherwise every subprocess recompiles the frameworks' modules.
unset PYTHONPATH

print_step() { echo "== $* (at $SECONDS s)"; }

# Usage: run_once NAME COMMAND...
# Runs COMMAND in the first job that reaches NAME. Other jobs wait until it has finished.
run_once() {
    (
        flock 9
        if [[ ! -e $work_directory/$1.done ]]; then
            "${@:2}"
            touch "$work_directory/$1.done"
        fi
    ) 9>"$work_directory/$1.lock"
}

install_apt_packages() {
    if ! dpkg -s "$@" &>/dev/null; then
        flock "$work_directory/apt.lock" sh -c \
            "apt-get update -qq && apt-get install -y -qq --no-install-recommends $* >/dev/null"
    fi
}

# Usage: create_conda_prefix DIRECTORY PACKAGE...
create_conda_prefix() {
    flock "$work_directory/conda.lock" micromamba create -q -y -p "$1" -c conda-forge "${@:2}"
}

install_uv() {
    python3 -m venv "$work_directory/uv"
    "$work_directory/uv/bin/pip" install -q uv
}

uv() {
    run_once uv install_uv
    "$work_directory/uv/bin/uv" "$@"
}

# Copies the tracked files to $work_directory/$1/source, so that each build has its own tree.
copy_source_tree() {
    mkdir -p "$work_directory/$1/source"
    git -C "$repository" ls-files -z | tar -C "$repository" --null -T - -c |
        tar -C "$work_directory/$1/source" -x
}

# Usage: run_pytest MARKER_EXPRESSION PYTEST_COMMAND...
# Runs the tests that match the expression. An empty expression selects pytest's default set.
run_pytest() {
    local markers="not huge and not cross_platform${1:+ and ($1)}"
    PYTEST_ADDOPTS="-q -rfEs --durations=10 -m '$markers' ${PYTEST_ADDOPTS:-}" "${@:2}"
}

# Usage: check_installation PYTHON_COMMAND
# Runs outside the source tree, so that the installed package is imported.
check_installation() {
    (
        cd "$work_directory"
        "$1" "$repository/examples/quickstart.py"
        "$1" "$repository/tests/smoke.py"
    )
}
