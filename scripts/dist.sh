#!/usr/bin/env bash
# Builds the sdist, the wheels and a tarball of the prefix into dist/, and tests each outside the
# checkout. One wheel is for every Python with a GIL, and the other for Python 3.14t.
#
# Binaries are linked against glibc 2.28, so that they run on clusters. The sysroot for that is
# UNHANG_SYSROOT, or else conda-forge's if micromamba is on PATH. With neither they need this
# machine's glibc. Either way auditwheel reads the wheel's tag from its symbols.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD work=$PWD/build/dist arch=$(uname -m)
tools=$work/tools/bin

mkdir -p "$work"
[[ -x $tools/python ]] || "${PYTHON:-python3}" -m venv --clear "$work/tools"
"$tools/pip" install --quiet auditwheel build patchelf pytest pytest-timeout

scripts/environment.sh 3.14t
free_threaded=
if [[ -x build/env/pythons/3.14t ]]; then
  free_threaded=$work/free-threaded/bin/python
  [[ -x $free_threaded ]] || "$(realpath build/env/pythons/3.14t)" -m venv --clear "$work/free-threaded"
  "$free_threaded" -m pip install --quiet build
else
  echo "dist.sh: no wheel for Python 3.14t; put python3.14t or micromamba on PATH" >&2
fi

sysroot=${UNHANG_SYSROOT:-}
if [[ -z $sysroot ]] && command -v micromamba >/dev/null; then
  sysroot=$work/sysroot/$arch-conda-linux-gnu/sysroot
  [[ -d $sysroot ]] || micromamba create --quiet --yes --prefix "$work/sysroot" \
    --channel conda-forge "sysroot_linux-${arch/x86_/}=2.28" || sysroot=
fi
if [[ -n $sysroot ]]; then
  if [[ ! -e $sysroot/usr/lib64/libc.so ]]; then
    echo "dist.sh: '$sysroot' has no usr/lib64/libc.so; set UNHANG_SYSROOT to a glibc sysroot" >&2
    exit 1
  fi
  # -B and -L put the sysroot ahead of the folders that the compiler knows by their full paths. The
  # compiler's libgcc_s may need a newer glibc, but each machine runs with its own.
  cat >"$work/cc" <<EOF
#!/bin/sh
exec ${CC:-cc} --sysroot="$sysroot" -B"$sysroot/usr/lib64" -L"$sysroot/usr/lib64" \\
  -L"$sysroot/lib64" -Wl,--allow-shlib-undefined "\$@"
EOF
  chmod +x "$work/cc"
  linker=(CC="$work/cc" "CARGO_TARGET_${arch^^}_UNKNOWN_LINUX_GNU_LINKER=$work/cc")
else
  echo "dist.sh: no sysroot, so the binaries will need this machine's glibc" >&2
  linker=()
fi

rm -rf dist "$work/plain" "$work/cmake" "$work/prefix"
# The wheel is built from the sdist, which shows that the sdist is whole.
"$tools/python" -m build --sdist --outdir dist . >"$work/build.log"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Fresh timestamps, as cargo goes by them.
tar --extract --touch --file dist/*.tar.gz --directory "$scratch"
source=$(echo "$scratch"/unhang-*)
for python in "$tools/python" ${free_threaded:+"$free_threaded"}; do
  env "${linker[@]}" CARGO_TARGET_DIR="$work/cargo" \
    "$python" -m build --wheel --outdir "$work/plain" "$source" >>"$work/build.log"
done
PATH=$tools:$PATH auditwheel repair --wheel-dir dist "$work"/plain/*.whl

name=$(basename "$source")-linux-$arch
env "${linker[@]}" cmake -S "$source" -B "$work/cmake" \
  -DUNHANG_PREBUILT_LIBRARY="$work/cargo/release/libunhang.so" >>"$work/build.log"
cmake --build "$work/cmake" >>"$work/build.log"
cmake --install "$work/cmake" --prefix "$work/prefix/$name" >>"$work/build.log"
cp LICENSE-* "$work/prefix/$name"
tar --create --gzip --owner=0 --group=0 --file "dist/$name.tar.gz" --directory "$work/prefix" "$name"

TEST_DIST=$root/dist TEST_SYSROOT=$sysroot TEST_FREE_THREADED=$free_threaded \
  "$tools/python" -m pytest --quiet tests/project/packaging/test_dist.py
ls -1 dist
