"""What the tests and the benchmarks share: running the command, building and judging models."""

import os

# ONNX Runtime reads this as it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
