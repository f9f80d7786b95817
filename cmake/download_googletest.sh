#!/bin/sh
# Extracts Debian's `googletest` package, which holds the sources, into the directory $1.
# With its own package lists it needs neither root nor an earlier `apt-get update`.
set -eu

state_directory=$(mktemp -d)
trap 'rm -rf "$state_directory"' EXIT
cd "$state_directory"
mkdir -p lists/partial

run_apt() {
  apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o Acquire::Retries=3 "$@"
}

run_apt update
run_apt download googletest
dpkg-deb --extract googletest_*.deb "$1"
