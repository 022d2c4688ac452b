#!/bin/sh
# Installs what the tests need and the system lacks: an OpenCL driver (PoCL), Oclgrind and Graphviz.
set -eu

missing=""
ls /etc/OpenCL/vendors/*.icd >/dev/null 2>&1 || [ -n "${OCL_ICD_VENDORS:-}" ] || missing="pocl-opencl-icd"
command -v oclgrind >/dev/null || missing="$missing oclgrind"
command -v dot >/dev/null || missing="$missing graphviz"
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Please install your system's packages for: $missing. The tests that need them will fail until then." >&2
    exit 0
fi
echo "Installing $missing"
[ "$(id -u)" = 0 ] && as_root="" || as_root="sudo"
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
