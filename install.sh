#!/bin/sh
# Usage: install.sh FOLDER VERSIONS [EXTRAS]
# Installs iclprobe into the virtual environment FOLDER, which it makes if need be.
# VERSIONS is `locked` (uv.lock), `oldest` or `newest` (the ends of the ranges in pyproject.toml).
set -eu
export PIP_DISABLE_PIP_VERSION_CHECK=1
folder=$1 versions=$2 extras=${3:+[$3]}
python=${PYTHON:-python3} uv=.venv/bin/uv

# In an environment made here, `.clone` names the clone, or else the process that is installing.
# Nothing can mend one that was cut short or moved, so it is made again. Others are never removed.
mark() { [ ! -f "$1/.clone" ] || printf '%s\n' "$2" >"$1/.clone"; }
for own in .venv*; do
  [ -f "$own/.clone" ] && state=$(cat "$own/.clone") || continue
  if [ "$state" != "$(pwd -P)" ] && ! kill -0 "$state" 2>/dev/null; then
    echo "$own was left unfinished, or made in another folder; making it again."
    rm -rf "$own"
  fi
done
marked() {
  mark "$folder" $$
  "$@" && status=0 || status=$?
  [ $status -gt 128 ] && exit $status # It was killed.
  mark "$folder" "$(pwd -P)"
  return $status
}

# A new pip takes seconds to set up, so Python's own serves until uv has installed one.
pip() { if [ -x .venv/bin/pip ]; then .venv/bin/pip "$@"; else "$python" -m pip "$@"; fi; }
if [ ! -x $uv ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "$python is not Python 3.11 or later; try make PYTHON=python3.11" >&2; exit 2; }
  [ -d .venv ] || { mkdir .venv && echo $$ >.venv/.clone; }
  "$python" -m venv --without-pip .venv
  "$python" -c 'import pip; assert pip.__version__ >= "22.3"' 2>/dev/null || "$python" -m venv .venv
  pip --python .venv install -q --no-compile "uv>=0.13,<0.14"
  mark .venv "$(pwd -P)"
fi
[ -d "$folder" ] || { $uv venv -q --python .venv/bin/python "$folder" && echo $$ >"$folder/.clone"; }

# uv does not read pip's settings, and a mirror may be the only way to the packages.
pip_setting() { pip config get "global.$1" 2>/dev/null || true; }
index=${UV_DEFAULT_INDEX:-${PIP_INDEX_URL:-$(pip_setting index-url)}}
links=${PIP_FIND_LINKS:-$(pip_setting find-links)}
set -- --python "$folder" --system-certs --constraints "$folder/pins.txt" -e ".$extras"
[ -z "$index" ] || set -- "$@" --default-index "$index"
for link in $links; do set -- "$@" --find-links "$link"; done

# The lock's torch is the CUDA build, so the lock gives versions only: the CPU build has the same.
$uv export -q --frozen --all-extras --no-hashes --no-emit-project >"$folder/locked.txt"
case $versions in
  locked) cp "$folder/locked.txt" "$folder/pins.txt" && set -- "$@" pip ;;
  oldest) set -- "$@" --resolution lowest-direct ;;
  newest) set -- "$@" --upgrade ;;
esac
if [ "$versions" != locked ]; then # Another torch is gigabytes, so it is taken only if asked for.
  { [ -n "${ANY_TORCH:-}" ] || grep '^torch==' "$folder/locked.txt"; } >"$folder/pins.txt"
fi

if [ "$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then
  marked env UV_HTTP_RETRIES=0 $uv pip install -q "$@" --torch-backend cpu \
    2>"$folder/cpu-torch.log" && exit
  echo "No CPU build of torch from its own index (see $folder/cpu-torch.log); trying the usual one."
fi
marked $uv pip install -q "$@"
