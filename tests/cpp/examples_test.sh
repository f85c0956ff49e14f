#!/usr/bin/env bash
set -euxo pipefail

# 29.49 GiB less 0.4 of runtime and 15 of weights leaves room for 14 segments of 1 GiB + 2 MiB.
[[ $(examples/capacity 2>/dev/null) == "14 sequences fit" ]]

output=$(examples/transformer_layer 2>&1)
grep -q "FITS on 910b3" <<<"$output"
[[ $(grep -c "host read at .*transformer_layer.cc" <<<"$output") == 1 ]]
