#!/usr/bin/env bash
# Installs what a fresh Debian machine lacks. Each part does nothing when it is already there.
# Usage: scripts/setup.sh (system | linters | bazel | browser | arm64 | uv | mindspore | frameworks
#                          | serving | trackers | python EXTRA [GROUP...] | conda FOLDER PACKAGE...)
set -euo pipefail
cd "$(dirname "$0")/.."

apt_install() {
  local missing=()
  for package in "$@"; do
    dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  local root=()
  ((EUID == 0)) || root=(sudo)
  "${root[@]}" apt-get update -qq
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# install_into VENV EXTRA [GROUP...]
install_into() {
  local groups=()
  for group in "${@:3}"; do groups+=(--group "$group"); done
  local wanted=(--python "$1" -r pyproject.toml ${2:+--extra "$2"} --group build "${groups[@]}")
  # Releases of PyTorch bring CUDA libraries with different names that install the same files.
  if [[ $(.venv/bin/uv pip install --dry-run "${wanted[@]}" 2>&1) == *' - torch=='* ]]; then
    .venv/bin/uv pip freeze -q --python "$1" | grep -oE '^(nvidia-[a-z0-9-]+|torch|torchvision)==' |
      tr -d = | xargs .venv/bin/uv pip uninstall -q --python "$1"
  fi
  .venv/bin/uv pip install -q --compile-bytecode "${wanted[@]}"
  local add=(.venv/bin/uv pip install -q --python "$1" --no-deps --reinstall --compile-bytecode)
  local build=(--no-build-isolation -Cbuild-dir=build/wheel)
  if [[ -n ${EDITABLE:-} ]]; then
    "${add[@]}" "${build[@]}" -e .
    return
  fi
  # Only .venv builds, because a build from another environment would start again from nothing.
  .venv/bin/uv pip install -q --python .venv --group build
  rm -rf build/dist
  .venv/bin/uv build -q --wheel --python .venv "${build[@]}" --out-dir build/dist
  "${add[@]}" build/dist/*.whl
}

case "$1" in
  system)
    apt_install g++ cmake ninja-build pkg-config python3-dev python3-venv libabsl-dev libprotobuf-dev \
      protobuf-compiler libboost-stacktrace-dev libgtest-dev libgmock-dev libbenchmark-dev
    ;;
  linters)
    apt_install clang-format-22 clang-tidy-22
    ;;
  bazel)
    if [[ ! -x .tools/bin/bazel ]]; then
      scripts/setup.sh conda .tools "bazel=$(cat .bazelversion)" buildifier actionlint
    fi
    # Debian's copies of the two rule sets that Bazel would otherwise download.
    apt_install bazel-rules-cc bazel-rules-java
    cat >.bazelrc.local <<RC
startup --server_javabase=$PWD/.tools/lib/jvm
common --override_repository=rules_cc=/usr/share/bazel/rules/cc
common --override_repository=rules_java=/usr/share/bazel/rules/java
RC
    ;;
  browser)
    apt_install chromium
    ;;
  arm64)
    apt_install g++-aarch64-linux-gnu qemu-user
    # The arm64 libraries are only unpacked, with a package list of their own, so that the system
    # does not need a second architecture.
    folder=$PWD/build/arm64
    if [[ ! -d $folder/root ]]; then
      mkdir -p "$folder"/apt/{lists,archives}/partial
      apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1 -o Dir::State::status=/dev/null
        -o "Dir::State=$folder/apt" -o "Dir::Cache=$folder/apt")
      "${apt[@]}" update
      "${apt[@]}" install --download-only --no-install-recommends \
        libabsl-dev libprotobuf-dev libboost-dev libgmock-dev
      for package in "$folder"/apt/archives/*.deb; do dpkg-deb -x "$package" "$folder/apt/root"; done
      mv "$folder/apt/root" "$folder/root"
      rm -r "$folder/apt"
    fi
    ;;
  conda)
    if [[ ! -f $2/.packages || $(<"$2/.packages") != "${*:3}" ]]; then
      scripts/setup.sh uv
      .venv/bin/uv run -q --no-project --isolated --with py-rattler scripts/conda_forge.py "${@:2}"
      echo "${*:3}" >"$2/.packages"
    fi
    ;;
  uv)
    [[ -x .venv/bin/uv ]] || { python3 -m venv .venv && .venv/bin/pip install -q uv; }
    ;;
  python)
    scripts/setup.sh uv
    install_into .venv "${@:2}"
    ;;
  frameworks)
    for pins in benchmarks/frameworks/*.txt; do
      folder=build/frameworks/$(basename "$pins" .txt)
      [[ -d $folder ]] || .venv/bin/uv venv -q --python build/manylinux/python3.11/bin/python "$folder"
      .venv/bin/uv pip install -q --python "$folder" -r "$pins" --reinstall-package npu-dryrun \
        --compile-bytecode dist/npu_dryrun-*-cp311-*.whl
    done
    ;;
  serving)
    # As docs/serving.md says.
    for pins in benchmarks/serving/vllm-ascend-*.txt; do
      name=$(basename "$pins" .txt)
      release=${name#vllm-ascend-} folder=build/serving/$name
      add=(.venv/bin/uv pip install -q --compile-bytecode --python "$folder")
      if [[ ! -f $folder/.complete ]]; then
        .venv/bin/uv venv -q --clear --python build/manylinux/python3.11/bin/python "$folder"
        "${add[@]}" "vllm==${release%rc*}" -r "$pins" --overrides "$pins" pytest
        "${add[@]}" --no-deps "vllm-ascend==$release"
        touch "$folder/.complete"
      fi
      "${add[@]}" --reinstall-package npu-dryrun dist/npu_dryrun-*-cp311-*.whl
    done
    ;;
  trackers)
    # They hold back protobuf and other libraries, and need no framework.
    scripts/setup.sh uv
    [[ -d .venv-trackers ]] || python3 -m venv --without-pip .venv-trackers
    install_into .venv-trackers "" trackers
    ;;
  mindspore)
    # It needs NumPy 1, which the other libraries refuse.
    [[ -d .venv-mindspore ]] || python3 -m venv --without-pip .venv-mindspore
    .venv/bin/uv pip install -q --python .venv-mindspore pytest
    install_into .venv-mindspore mindspore
    ;;
  *)
    echo "unknown part: $1" >&2
    exit 2
    ;;
esac
