# Sourced by the other scripts, from the repository's root.
#   PYTHON  the interpreter that makes a new environment (python3)
#   VENV    an environment to use in place of .venv; a torch that it already has is kept
#   TORCH   the torch that a new .venv gets

# Without a GPU, pip gets the small CPU build of this release if its index has one.
CPU_TORCH="torch==2.13.0"
CUDA_TORCH="torch==2.14.1"
# What the tests need beside a CUDA torch.
CUDA_EXTRAS=test,cupy,kernels

# Most of these packages' modules are never imported, and Python compiles the rest when they are.
unset PYTHONDONTWRITEBYTECODE
pip_install() { python -m pip install --quiet --no-compile "$@"; }

# enter_environment FOLDER: makes it if needed, and activates it.
enter_environment() {
  local folder=$1
  if [ ! -x "$folder/bin/python" ]; then
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "trainer_rank needs Python 3.11 or newer. Set PYTHON to one." >&2
      exit 1
    }
    "$python" -m venv "$folder" || { rm -f "$folder"/bin/python*; exit 1; }
  fi
  PATH="$(cd "$folder" && pwd)/bin:$PATH"
}

install_torch() { python -c 'import torch' 2>/dev/null || pip_install "$1" numpy; }

# use_environment FOLDER TORCH EXTRAS: makes it, installs, builds and activates, as far as needed.
use_environment() {
  local folder=$1 torch=$2 extras=$3
  enter_environment "$folder"

  # Each extra has a stamp. An editable install points at one checkout, so the stamp names it.
  local stamp="$folder/.trainer-rank" wanted extra stale=false
  wanted=$(pwd -P; cat pyproject.toml setup.py | cksum)
  for extra in ${extras//,/ }; do
    [ "$(cat "$stamp-$extra" 2>/dev/null)" = "$wanted" ] || stale=true
  done
  if $stale; then
    echo "Installing into $folder ..." >&2
    install_torch "$torch"
    pip_install "setuptools>=77" ninja
    python -c 'import runpy; runpy.run_path("trainer_rank/native/recipe.py")["check"]()'
    pip_install --no-build-isolation --editable ".[$extras]"
    for extra in ${extras//,/ }; do echo "$wanted" >"$stamp-$extra"; done
  fi
  python -c 'import sys, trainer_rank.native as n; sys.exit(not n.is_built())' ||
    python setup.py --quiet build_ext --inplace
}

use_default_environment() {
  local torch=$CPU_TORCH
  if nvidia-smi --list-gpus >/dev/null 2>&1; then torch=$CUDA_TORCH; fi
  use_environment "${VENV:-.venv}" "${TORCH:-$torch}" "$1"
}

# The latest releases of the libraries, in .venv-newest. It fails if pip has held one back, since
# the tests would then pass for a release that they never ran on.
use_newest_environment() {
  local libraries=(torch transformers peft trl) library versions installed latest
  enter_environment .venv-newest
  pip_install --upgrade "${libraries[@]}" accelerate numpy
  use_environment .venv-newest torch "$CUDA_EXTRAS"
  for library in "${libraries[@]}"; do
    versions=$(python -m pip index versions "$library")
    installed=$(awk '/INSTALLED:/ { print $2 }' <<<"$versions")
    latest=$(awk '/LATEST:/ { print $2 }' <<<"$versions")
    if [ -z "$latest" ] || [ "$installed" != "$latest" ]; then
      echo "pip installed $library $installed, but the latest is $latest. A constraint in pip's" \
        "settings or another package's requirement holds it back." >&2
      exit 1
    fi
    echo "$library $installed"
  done
}
