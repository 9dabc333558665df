#!/usr/bin/env bash
# Builds the Python package into build/python, for any Python from 3.10 on:
#
#   scripts/develop.sh && PYTHONPATH=$PWD/build/python python ...
#
# Python files are linked, so run it again only after adding one, or after changing Rust or C.
# RELEASE=1 builds with optimisation, into build/python-release. With a free-threaded
# $PYTHON it adds that one's own extension beside the other.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ${RELEASE:-0} == 1 ]]; then
  profile=release out=build/python-release optimise=-O2
  cargo build --quiet --lib --release
else
  profile=debug out=build/python optimise=-O0
  cargo build --quiet --lib
fi
package=$out/unhang
mkdir -p "$package/lib" "$package/include" "$package/share/torch" "$out/objects"

find "$package" -xtype l -delete
cp -rsf "$PWD/bindings/python/unhang/." "$package"
cp -rsf "$PWD/include/." "$package/include"
cp -rsf "$PWD/bindings/cpp/." "$package/include"
cp -rsf "$PWD/bindings/torch/." "$package/share/torch"
# Python reads no .pth file on PYTHONPATH, but it does import this.
ln -sf "$PWD/bindings/python/unhang.pth" "$out/sitecustomize.py"
# A new file and not an overwritten one, so that processes which have it loaded go on.
cp -u --remove-destination "${CARGO_TARGET_DIR:-target}/$profile/libunhang.so" "$package/lib/libunhang.so.0"

ask_python() { "${PYTHON:-python3}" -c "from sysconfig import *; print($1)"; }
python_headers=$(ask_python 'get_path("include")')
abi=$(ask_python 'get_config_var("SOABI") if get_config_var("Py_GIL_DISABLED") else "abi3"')
objects=()
for source in bindings/python/ext/*.c; do
  object=$out/objects/$(basename "$source" .c).$abi.o
  objects+=("$object")
  if [[ ! -e $object || -n $(find "$source" bindings/python/ext/*.h include -newer "$object") ]]; then
    "${CC:-cc}" -std=gnu11 -g "$optimise" -fPIC -fno-plt -fvisibility=hidden \
      -Wall -Wextra -Wno-unused-parameter -Werror -Iinclude -isystem "$python_headers" \
      -c "$source" -o "$object"
  fi
done
"${CC:-cc}" -shared -pthread "${objects[@]}" "$package/lib/libunhang.so.0" -ldl \
  -Wl,-z,nodelete,-rpath,'$ORIGIN/lib' -o "$package/_native.$abi.so"
"${CC:-cc}" -shared -fPIC -Iinclude bindings/command/preload.c -Wl,--no-as-needed \
  "$package/lib/libunhang.so.0" -Wl,-rpath,'$ORIGIN' -o "$package/lib/libunhang-run.so"
echo "export PYTHONPATH=$PWD/$out"
