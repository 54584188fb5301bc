# Sourced by the other scripts, from the repository's root: fetches the tools that they need.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/cuguard-tests

# from_conda FOLDER FILE PACKAGE...: installs the packages in FOLDER, unless that already has FILE.
from_conda() {
  local folder=$1 file=$2 installer
  shift 2
  [ -e "$folder/$file" ] && return
  installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "this needs micromamba, mamba or conda, to fetch: $*" >&2
    exit 1
  }
  "$installer" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@"
}

# from_debian PACKAGE...: installs those that are missing.
from_debian() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# from_pypi PACKAGE...: installs them in a virtual environment, whose programs are in $python_tools.
python_tools=$PWD/target/python/bin
from_pypi() {
  [ -x "$python_tools/pip" ] || python3 -m venv target/python
  "$python_tools/pip" install --quiet --disable-pip-version-check "$@"
}
