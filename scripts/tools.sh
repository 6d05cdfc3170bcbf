#!/usr/bin/env bash
# Installs what the slow tests need beyond .venv, each into a folder of its own under .rigs/.
set -euo pipefail
cd "$(dirname "$0")/.."

pip=(.venv/bin/python -m pip --quiet --disable-pip-version-check)

# once FOLDER STAMP COMMAND...: runs the command unless it has filled the folder for this stamp.
once() {
  local folder=.rigs/$1 stamp="$PWD $2"
  [ "$(cat "$folder/.complete" 2>/dev/null)" != "$stamp" ] || return 0
  echo "Installing $folder"
  rm -rf "$folder"
  "${@:3}"
  echo "$stamp" >"$folder/.complete"
}

program() {
  command -v micromamba >/dev/null || {
    echo "The slow tests get $1 from conda-forge; install micromamba first" >&2
    exit 2
  }
  micromamba create --quiet --yes --prefix "${3:-$PWD/.rigs/$1}" --channel conda-forge \
    "$1=$2" "${@:4}"
}

# PostgreSQL will not run as root, and another user may have no way into root's checkout.
postgresql() {
  if [ "$EUID" != 0 ]; then
    program postgresql 18
    return
  fi
  local outside
  outside=$(mktemp --directory /var/tmp/adapter-server-tests.XXXXXX)
  chmod a+rx "$outside"
  (umask 022 && program postgresql 18 "$outside/postgresql")
  ln -s "$outside/postgresql" .rigs/postgresql
}

# conda-forge's Prometheus lacks promtool. Debian's package is only unpacked, so no server starts.
promtool() {
  mkdir -p .rigs/promtool/usr/bin
  if type -P promtool >/dev/null; then
    ln -s "$(type -P promtool)" .rigs/promtool/usr/bin/
    return
  fi
  cd .rigs/promtool
  apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus || {
    echo "The slow tests need promtool; put it on the PATH, or run apt-get update" >&2
    exit 2
  }
  dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
  rm ./*.deb
  cd ../..
}

packages() {
  "${pip[@]}" install --no-deps --target ".rigs/$1/${2:-}" --requirement "requirements/$1.txt"
}

# Ray Serve opens a port on every interface for each replica, and has no setting for it.
ray_on_loopback() {
  packages ray
  sed -i 's/"\[::\]:0"/"127.0.0.1:0"/' .rigs/ray/ray/serve/_private/replica.py
}

# The Python and the packages of the Docker image. torch is the release that the CPU's operators
# were compiled for. uv unpacks its gigabytes in a fraction of pip's time.
image() {
  program python 3.14 "$PWD/.rigs/image" uv
  local uv=(.rigs/image/bin/uv pip install --quiet --no-cache --python .rigs/image/bin/python)
  "${uv[@]}" --requirement requirements/torch.txt --requirement requirements/vision.txt
  "${uv[@]}" --no-deps --requirement requirements/image.txt --requirement requirements/docker.txt
  "${uv[@]}" --no-deps --no-build-isolation --editable .
}

mkdir -p .rigs
once postgresql 18.x postgresql
once seaweedfs 4 program seaweedfs 4
once kubernetes-helm 4 program kubernetes-helm 4
once promtool 2 promtool
once routers "$(cksum <requirements/routers.txt)" packages routers
once ray "$(cksum <requirements/ray.txt)" ray_on_loopback
once clients "$(cksum <requirements/clients.txt)" packages clients
once bnb "$(cksum <requirements/bnb.txt)" packages bnb
once lmcache "$(cksum <requirements/lmcache.txt)" packages lmcache
once image "$(cat requirements/{image,docker,torch,vision}.txt | cksum)" image
# Datasets cannot hash its tables unless Arrow lies in a folder of this name.
once trl "$(cksum <requirements/trl.txt)" packages trl site-packages
once mlx "$(cksum <requirements/mlx.txt)" packages mlx
