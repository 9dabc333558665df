#!/usr/bin/env bash
# Prepares what the Makefile runs Python from: scripts/environment.sh NAME...
#
#   wheel       builds the package into build/wheel
#   main        the linters, and conda-forge's CPU build of torch, or else PyPI's
#   frameworks  $PYTHON, with the newest torch and what people train with
#   bench       $PYTHON, with the newest torch and the benchmarks' peers
#   oldest      Python 3.10, with the oldest torch that is supported
#   newest      the newest Python at hand, with no torch
#   free-threaded  Python 3.14t, with the newest torch and a wheel of its own
#   pythons     a link to a bare interpreter of each version whose stacks are read
#   3.N, 3.14t  one of those links
#
# Each environment is build/env/NAME, and gets the wheel from $WHEELS (build/wheel) if it is there.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
uv=build/env/uv/bin/uv

mkdir -p build/env
{
  # `make test` runs two of these at once.
  flock 9
  if [[ ! -x $uv ]]; then
    "$python" -m venv build/env/uv
    build/env/uv/bin/pip install --quiet uv
  fi
} 9>build/env/uv.lock
# uv installs torch several times faster than pip, but reads none of pip's settings.
pip_setting() { build/env/uv/bin/pip config get "global.$1" 2>/dev/null || true; }
index=${PIP_INDEX_URL:-$(pip_setting index-url)} certificates=${PIP_CERT:-$(pip_setting cert)}
if [[ -n $index ]]; then export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}; fi
if [[ -n $certificates ]]; then export SSL_CERT_FILE=${SSL_CERT_FILE:-$certificates}; fi
export UV_PYTHON_DOWNLOADS=never UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-180}

installed_python() {
  local candidate
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
    if "$candidate" -c 'import sys, venv; print(sys.executable)' 2>/dev/null; then return; fi
  done
  return 1
}

conda_python() {
  local conda prefix=$PWD/build/env/python-$2
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  echo "environment: installing $1 from conda-forge into $prefix" >&2
  "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$1" "${3:-python-gil}" >&2 || return 1
  echo "$prefix/bin/python"
}

interpreter() {
  local minor
  case $1 in
    # PyPI's torch brings 4 GB of CUDA that no test here uses, and takes half as long again to import.
    main) conda_python python=3.11 main pytorch-cpu || interpreter own ;;
    oldest)
      installed_python 3.10 || conda_python python=3.10 oldest || {
        echo "environment: Python 3.10 is missing; put python3.10 or micromamba on PATH" >&2
        return 1
      }
      ;;
    newest)
      conda_python python newest && return
      for minor in {20..10}; do installed_python "3.$minor" && return; done
      interpreter own
      ;;
    free-threaded)
      link_python 3.14t
      realpath --canonicalize-existing build/env/pythons/3.14t
      ;;
    *) "$python" -c 'import sys; print(sys.executable)' ;;
  esac
}

link_python() {
  local link=build/env/pythons/$1 found
  [[ -x $link ]] && return
  mkdir -p build/env/pythons
  # The pin tells a free-threaded build, whose version ends in t, from the other.
  if found=$(installed_python "$1" || conda_python "python=${1%t}" "$1" "python_abi=*=*_cp${1/./}"); then
    ln -sf "$found" "$link"
  else
    echo "environment: Python $1 is missing, and its stack tests will be skipped" >&2
  fi
}

for name in "$@"; do
  if [[ $name == pythons ]]; then
    for minor in {10..15} 14t; do link_python "3.$minor"; done
    continue
  fi
  if [[ $name == 3.* ]]; then
    link_python "$name"
    continue
  fi
  if [[ $name == wheel ]]; then
    "$uv" build --quiet --wheel --clear --python "$(interpreter own)" --out-dir build/wheel
    continue
  fi
  folder=build/env/$name requirements=tests/requirements/$name.txt
  if [[ ! -f $requirements ]]; then
    echo "environment: '$name' is not one of wheel, main, frameworks, bench, oldest, newest, free-threaded, pythons" >&2
    exit 2
  fi
  install=("$uv" pip install --quiet --compile-bytecode --python "$folder/bin/python")
  if ! cmp -s "$requirements" "$folder/requirements.txt"; then
    echo "environment: installing $requirements into $folder" >&2
    base=$(interpreter "$name")
    if [[ $base == */python-main/* ]]; then
      "$uv" venv --quiet --clear --system-site-packages --python "$base" "$folder"
    else
      "$uv" venv --quiet --clear --python "$base" "$folder"
      if [[ $name == main ]]; then "${install[@]}" torch; fi
    fi
    "${install[@]}" --requirement "$requirements"
    cp "$requirements" "$folder/requirements.txt"
  fi
  wheels=${WHEELS:-build/wheel}
  if [[ $name == free-threaded ]]; then
    wheels=build/wheel-$name
    "$uv" build --quiet --wheel --clear --python "$folder/bin/python" --out-dir "$wheels"
  fi
  for wheel in "$wheels"/*.whl; do
    if [[ -f $wheel ]] && ! cmp -s "$wheel" "$folder/installed.whl"; then
      "$uv" pip install --quiet --reinstall --python "$folder/bin/python" "$wheel"
      "$folder/bin/python" -m compileall -q "$folder"/lib/python*/site-packages/unhang
      cp "$wheel" "$folder/installed.whl"
    fi
  done
done
