# shellcheck shell=bash
# Sourced by the other scripts. Activates .venv, and creates it if it does not exist.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
[[ -x $root/.venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$root/.venv"
export VIRTUAL_ENV=$root/.venv
export PATH=$VIRTUAL_ENV/bin:$PATH:/usr/local/cuda/bin:/opt/rocm/bin

pip_install() {
  pip install --quiet --disable-pip-version-check --constraint "$root/scripts/constraints.txt" "$@"
}

# Installs what a build with --no-build-isolation needs, and the packages given as arguments.
install_build_tools() { pip_install scikit-build-core apache-tvm-ffi cmake ninja "$@"; }

# Builds the checkout incrementally in build/python, and installs it with the extras in $1.
# Further arguments go to pip. A GPU back end takes minutes to compile, so it is built only if there
# is a GPU, unless MIXMLA_CUDA or MIXMLA_HIP is ON or OFF.
install_mixmla() {
  local cuda=OFF hip=OFF
  if nvidia-smi --list-gpus &>/dev/null; then cuda=ON; fi
  cuda=${MIXMLA_CUDA:-$cuda}
  if [[ $cuda == OFF && -e /dev/kfd ]] && command -v hipconfig >/dev/null; then hip=ON; fi
  hip=${MIXMLA_HIP:-$hip}
  if [[ $cuda == OFF && $hip == OFF ]]; then export CUDA_VISIBLE_DEVICES=; fi

  echo "Building mixmla (CUDA $cuda, HIP $hip) into .venv. The first run also installs PyTorch." >&2
  install_build_tools >&2
  MIXMLA_CUDA=$cuda MIXMLA_HIP=$hip pip_install --no-build-isolation -Cbuild-dir="$root/build/python" \
    "${root}[$1]" "${@:2}" >&2
}
