#!/usr/bin/env bash
# Makes sure that the named tools are there: scripts/setup.sh cmake mpi ...
#
# What is present is used. The rest comes from Debian where we may run apt-get, or else from
# conda-forge into build/tools, whose bin/ the Makefile puts on PATH. Failing both, this prints the
# command to run and exits with 1. SETUP_FROM=debian or conda-forge allows just that source.
set -euo pipefail
tools=$(cd "$(dirname "$0")/.." && pwd)/build/tools
PATH=$tools/bin:$PATH

# name | Debian's packages | conda-forge's
catalogue="
cmake|cmake make|cmake make
pkg-config|pkg-config|pkg-config
mpi|openmpi-bin libopenmpi-dev|openmpi
openmpi|openmpi-bin libopenmpi-dev|openmpi
mpich|mpich libmpich-dev|mpich
go|golang-go|go-nocgo
tbb|libtbb-dev|tbb-devel
moodycamel|libconcurrentqueue-dev|
gloo|libgloo-dev|
iproute|iproute2|
gfortran|gfortran|
slurmctld|slurmctld slurmd slurm-client|
qemu-aarch64|qemu-user|
aarch64-linux-gnu-g++|g++-aarch64-linux-gnu|
"

say() { echo "setup: $*" >&2; }
has() { command -v "$1" >/dev/null || [[ -x /usr/sbin/$1 ]]; }
field() { awk -F'|' -v name="$1" -v n="$2" '$1 == name { print $n }' <<<"$catalogue"; }

# Runs a compiler, if there is one, on a file that includes a header.
finds_header() {
  local header=$1
  shift
  echo "#include <$header>" | "$@" -E -x c++ - >/dev/null 2>&1
}

# One MPI: under Debian's suffixed names, or as the default, whose launcher says what it is.
has_mpi() {
  local suffix=$1 banner=$2
  if has "mpirun.$suffix" && finds_header mpi.h "mpicxx.$suffix"; then return; fi
  has mpirun && [[ $(mpirun --version 2>&1) =~ $banner ]] && finds_header mpi.h mpicxx
}

is_present() {
  case $1 in
    cmake)
      has cmake && has make &&
        printf '3.18\n%s\n' "$(cmake --version | awk 'NR == 1 { print $3 }')" | sort -CV
      ;;
    mpi) has mpirun && finds_header mpi.h mpicxx ;;
    openmpi) has_mpi openmpi 'Open ?(MPI|RTE)' ;;
    mpich) has_mpi mpich HYDRA ;;
    tbb) finds_header tbb/version.h "${CXX:-c++}" -I"$tools/include" ;;
    moodycamel) finds_header concurrentqueue/concurrentqueue.h "${CXX:-c++}" ;;
    gloo) finds_header gloo/config.h "${CXX:-c++}" ;;
    iproute) has ip ;;
    *) has "$1" ;;
  esac
}

apt_is_updated=false
from_debian() {
  local packages as_root=()
  read -ra packages <<<"$(field "$1" 2)"
  [[ ${SETUP_FROM:-debian} == debian ]] && has apt-get || return 1
  if ((EUID != 0)); then
    has sudo && sudo -n true 2>/dev/null || return 1
    as_root=(sudo -n)
  fi
  say "$1 is missing; installing ${packages[*]} with apt-get"
  local apt=(${as_root[@]+"${as_root[@]}"} env DEBIAN_FRONTEND=noninteractive apt-get -qq
    -o DPkg::Lock::Timeout=120)
  $apt_is_updated || "${apt[@]}" update >&2 || true
  apt_is_updated=true
  "${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null
}

# The two MPIs cannot share a prefix, and their wrappers name a compiler that only conda has.
expose_mpi() {
  local kind=$1 is_default=$2 program
  mkdir -p "$tools/bin"
  for program in mpicc mpicxx mpirun mpiexec; do
    {
      echo '#!/bin/sh'
      echo 'export OMPI_CC="${CC:-cc}" OMPI_CXX="${CXX:-c++}"'
      echo 'export MPICH_CC="${CC:-cc}" MPICH_CXX="${CXX:-c++}"'
      printf 'exec %q "$@"\n' "$tools/$kind/bin/$program"
    } >"$tools/bin/$program.$kind"
    chmod +x "$tools/bin/$program.$kind"
    if $is_default; then ln -sf "$program.$kind" "$tools/bin/$program"; fi
  done
}

from_conda_forge() {
  local packages conda prefix=$tools verb=create
  read -ra packages <<<"$(field "$1" 3)"
  [[ ${SETUP_FROM:-conda-forge} == conda-forge && -n ${packages[0]:-} ]] || return 1
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  if [[ $1 == *mpi* ]]; then
    prefix=$tools/${packages[0]}
  else
    # The folder may hold an MPI already, and `create` refuses one that is not empty.
    mkdir -p "$prefix/conda-meta" && touch "$prefix/conda-meta/history"
  fi
  if [[ -d $prefix/conda-meta ]]; then verb=install; fi
  say "$1 is missing; installing ${packages[*]} from conda-forge into $prefix"
  "$conda" "$verb" -q -y -p "$prefix" --override-channels -c conda-forge "${packages[@]}" >&2 ||
    return 1
  case $1 in
    mpi) expose_mpi openmpi true ;;
    openmpi | mpich) expose_mpi "$1" false ;;
  esac
}

known=$(awk -F'|' 'NF { printf " %s", $1 }' <<<"$catalogue")
if (($# == 0)); then
  say "name what you need, from:$known"
  exit 2
fi
for name in "$@"; do
  if [[ -z $(field "$name" 1) ]]; then
    say "'$name' is not one of:$known"
    exit 2
  fi
done
if [[ ! ${SETUP_FROM:-debian} =~ ^(debian|conda-forge)$ ]]; then
  say "SETUP_FROM is '$SETUP_FROM'; set it to debian or conda-forge, or unset it"
  exit 2
fi

status=0
for name in "$@"; do
  if is_present "$name"; then continue; fi
  if from_debian "$name" && hash -r && is_present "$name"; then continue; fi
  if from_conda_forge "$name" && hash -r && is_present "$name"; then continue; fi
  say "$name is missing, and could not be installed. Run this, or your system's equivalent:"
  echo "  sudo apt-get install $(field "$name" 2)" >&2
  if [[ -n $(field "$name" 3) ]]; then
    echo "  Without root: put micromamba or conda on PATH, then run scripts/setup.sh $name" >&2
  fi
  status=1
done
exit $status
