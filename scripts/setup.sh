#!/usr/bin/env bash
# Installs the missing prerequisites of `make run`, `make lint` or `make test`, and logs each installation.
# PYTHON names an interpreter to use instead of the version in .python-version.
set -euo pipefail
cd "$(dirname "$0")/.."
make_target=$1

log() { echo "setup: $*" >&2; }
has_command() { command -v "$1" >/dev/null; }

# Takes the package names for apt, dnf and pacman.
install_system_packages() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    # shellcheck disable=SC2086
    if has_command apt-get; then
        log "installing $1 with apt-get"
        $sudo apt-get update -qq
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $1 >/dev/null
    elif has_command dnf; then
        log "installing $2 with dnf"
        $sudo dnf install -y -q $2
    elif has_command pacman; then
        log "installing $3 with pacman"
        $sudo pacman -S --needed --noconfirm $3
    else
        log "install your system's equivalent of $1, then run this again"
        exit 2
    fi
}

# Takes a directory and package specifications. Fails if there is no conda client, and leaves no partial directory.
install_conda_packages() {
    local directory=$PWD/$1 client
    shift
    for client in micromamba mamba conda; do
        if has_command $client; then
            log "installing $* from conda-forge into $directory"
            rm -rf "$directory"
            $client create -y -q -p "$directory" --override-channels -c conda-forge "$@" >/dev/null && return
            rm -rf "$directory"
        fi
    done
    return 1
}

get_python_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null; }
has_required_version() { [ "$(get_python_version "$1")" = "$python_version" ]; }

# Prints the path of an interpreter of $python_version that can create a virtual environment.
find_python() {
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} $(type -aP "python$python_version" python3 python) .drivers/python/bin/python; do
        if has_required_version "$candidate" && "$candidate" -c 'import ensurepip' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

install_python_with_uv() {
    has_command "$1" || return 1
    log "installing Python $python_version with uv"
    "$1" python install -q --no-bin "$python_version" && "$1" python find --managed-python --system "$python_version"
}

# Prints the path of the new interpreter.
install_python() {
    install_python_with_uv uv && return
    install_conda_packages .drivers/python "python=$python_version" pip && echo .drivers/python/bin/python && return
    log "installing uv into .drivers/uv"
    # From another directory, because a pyenv shim fails where .python-version names a missing version.
    local directory=$PWD/.drivers/uv
    (cd / && python3 -c 'import ensurepip' 2>/dev/null) || install_system_packages python3-venv python3 python >&2
    (cd / && python3 -m venv --clear "$directory") && "$directory/bin/python" -m pip install -q uv >&2 &&
        install_python_with_uv "$directory/bin/uv"
}

python_version=$(tr -d '[:space:]' <.python-version)
if [ -n "${PYTHON:-}" ] && ! python_version=$(get_python_version "$PYTHON"); then
    log "PYTHON=$PYTHON is not a Python interpreter"
    exit 2
fi

# The stamp holds the checkout's path, because the scripts of a virtual environment break when it is moved.
if ! { has_required_version .venv/bin/python && [ "$(cat .venv/created-in 2>/dev/null)" = "$PWD" ] &&
    .venv/bin/python -c 'import pip' 2>/dev/null; }; then
    if ! python=$(find_python || install_python); then
        log "install Python $python_version, or name an interpreter from 3.12 to 3.14: make $make_target PYTHON=python3.12"
        exit 2
    fi
    log "creating .venv with Python $python_version ($python)"
    "$("$python" -c 'import sys; print(sys._base_executable)')" -m venv --clear .venv
    echo "$PWD" >.venv/created-in
fi

package=.
stamp=.venv/installed-run
if [ "$make_target" != run ]; then
    package='.[dev,models,ort-webgpu,web]'
    stamp=.venv/installed-dev
fi
if [ ! $stamp -nt pyproject.toml ] || [ ! -x .venv/bin/conformance ]; then
    log "installing $package and its Python dependencies into .venv"
    .venv/bin/python -m pip install -q --disable-pip-version-check -e "$package"
    touch $stamp .venv/installed-run
fi
[ "$make_target" != lint ] || exit 0

if ! .venv/bin/python -c 'import wgpu; raise SystemExit(not any(
    adapter.info["backend_type"] != "OpenGL" for adapter in wgpu.gpu.enumerate_adapters_sync()))' 2>/dev/null; then
    log "no GPU adapter found, so Mesa's software Vulkan driver is needed"
    install_system_packages "libvulkan1 mesa-vulkan-drivers" "vulkan-loader mesa-vulkan-drivers" "vulkan-icd-loader vulkan-swrast"
fi
[ "$make_target" = test ] || exit 0

has_command chromium || has_command chromium-browser || has_command google-chrome ||
    install_system_packages chromium chromium chromium
has_command npm || install_system_packages npm npm npm
has_command git || install_system_packages git git git
# ONNX Runtime's plugin rejects old versions of Mesa. Without conda it uses Chromium's SwiftShader.
[ -d .drivers/lavapipe ] || install_conda_packages .drivers/lavapipe mesa-lavapipe || true
# Debian's firefox-esr is too old for WebGPU. Firefox from conda-forge uses the system's GTK.
[ -d .drivers/firefox ] || install_conda_packages .drivers/firefox firefox ||
    has_command firefox || install_system_packages firefox firefox firefox
has_command actionlint || [ -d .drivers/tools ] || install_conda_packages .drivers/tools actionlint ||
    log "actionlint is not installed, so the workflows will not be checked"
