#!/usr/bin/env bash
# Builds self-contained manylinux wheels into dist/. The compiler, the libraries and Python all come
# from conda-forge, so nothing in a wheel depends on this machine's distribution.
# Usage: scripts/wheel.sh PYTHON...   (a release such as 3.12, or an interpreter)
set -euo pipefail
cd "$(dirname "$0")/.."

glibc=2.28
machine=$(uname -m)
conda_platform=linux-${machine/x86_64/64}
work=$PWD/build/manylinux
tools=$work/tools

# These builds of Abseil and protobuf are the last that were made with a GCC old enough for the tag.
scripts/setup.sh conda "$tools" "gxx_impl_$conda_platform=11" "sysroot_$conda_platform=$glibc" \
  'libabseil ==20220623.0 *_5' libprotobuf=3.21.9 libboost-headers=1.82 ccache
export CXX=$tools/bin/$machine-conda-linux-gnu-g++ CMAKE_PREFIX_PATH=$tools

# The tag allows only what GCC 7's C++ library exports. Link with that library, and copy the few
# newer functions from our compiler's static one.
scripts/setup.sh conda "$work/gcc7" libstdcxx-ng=7.5
mkdir -p "$work/link"
echo "INPUT(\"$work/gcc7/lib/libstdc++.so.6\" \"$("$CXX" -print-file-name=libstdc++.a)\")" \
  >"$work/link/libstdc++.so"
export LDFLAGS="-L'$work/link' -Wl,--exclude-libs,libstdc++.a" CXXFLAGS=-pthread

# Only the Python module differs between the wheels. The core library comes from this cache.
export CMAKE_CXX_COMPILER_LAUNCHER=$tools/bin/ccache CCACHE_DIR=$work/ccache

for python in "$@"; do
  [[ $python == 3.* ]] || python=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  scripts/setup.sh conda "$work/python$python" "python=$python"
  rm -rf "$work/cmake" "$work/unrepaired"
  .venv/bin/uv build --wheel --python "$work/python$python/bin/python" --out-dir "$work/unrepaired" \
    -Cbuild-dir="$work/cmake" -Cwheel.license-files=LICENSE \
    -Cwheel.license-files=build/manylinux/tools/licenses/{libabseil,libprotobuf}/LICENSE
  AUDITWHEEL_LD_LIBRARY_PATH=$tools/lib .venv/bin/uv tool run --with patchelf auditwheel repair \
    --only-plat --plat "manylinux_${glibc/./_}_$machine" --wheel-dir dist "$work"/unrepaired/*.whl
done
