#!/usr/bin/env bash
# Records the jobs side by side on a GPU of 80 GB or more, of which each may use 4.95 GiB, and prints how each one ended.
# With --fixed, first_fixes.patch is applied to a copy of them first.
set -euo pipefail
jobs=$(dirname "$(realpath "$0")")
output=${1:?Give a folder for the recordings, and then --fixed or nothing}
mkdir -p "$output/jobs"
cp "$jobs"/*.py "$output/jobs"
cd "$output"
if [ "${2:-}" = --fixed ]; then
    patch --quiet --strip 1 --directory jobs --input "$jobs/first_fixes.patch"
fi
for script in jobs/*.py; do
    name=$(basename "$script" .py)
    (
        status=0
        python -m tracekit record --steps 0 -o "$name" -- python "$script" > /dev/null 2>&1 || status=$?
        echo "$name ended with status $status"
    ) &
done
wait
