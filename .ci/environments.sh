# The Python environments in which the tests run. Each is installed once and shared between jobs.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Prints the commands of the README's shell blocks that run the quickstart or the tests.
list_readme_commands() {
    awk -v RS='```' '/^sh\n/ && /quickstart|pytest/ { sub(/^sh\n/, ""); print }' README.md
}

# Usage: create_virtual_environment PYTHON
create_virtual_environment() {
    uv venv -q --python "$1" ../venv
    source ../venv/bin/activate
}

# The Python in .python-version with the latest libraries. The README's commands install fastdrop.
install_latest() {
    create_virtual_environment "$(<.python-version)"
    uv pip install -q pip setuptools Cython -r pyproject.toml --extra bench --extra lint
    eval "$(list_readme_commands | grep -v ^pytest)"
}

install_python315() {
    create_virtual_environment 3.15
    # h5py has no wheel for Python 3.15. Keras imports without it.
    uv pip install -q -e ".[test-all]" keras --excludes <(echo h5py)
}

install_minimum() {
    create_virtual_environment 3.14
    uv pip install -q -e ".[test-torch,jax,dask]" distributed \
        "torch==2.11.*" jax==0.11.2 "numpy==2.3.*" "dask==2025.1.*"
}

install_free_threaded() {
    create_conda_prefix "$PWD/../python" python-freethreading
    create_virtual_environment ../python/bin/python
    uv pip install -q -e ".[test-core]"
}

install_environment() {
    print_step "Install the $1 environment"
    install_apt_packages ccache g++
    copy_source_tree "$1"
    cd "$work_directory/$1/source"
    CC="ccache gcc" "install_${1//-/_}"
}

# Usage: activate_environment latest|python315|minimum|free-threaded
# Also changes to the environment's source tree, in which the extension is built.
activate_environment() {
    run_once "$1" install_environment "$1"
    cd "$work_directory/$1/source"
    source ../venv/bin/activate
    export TORCHINDUCTOR_CACHE_DIR=$work_directory/$1/inductor
    python -VV
    uv pip list -q | grep -E '^(dask|flax|jax|keras|numpy|torch) '
}
