kind: sglang
