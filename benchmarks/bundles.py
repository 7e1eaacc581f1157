#!/usr/bin/env python3
"""Time one step of a small two-model policy, in graphlathe and in LEAPP's InferenceManager.

    bundles.py TOOL [STEPS]

Both run the same bundle on the same inputs, on the CPU, in alternating rounds. A step goes from the
inputs in memory to the outputs in memory. Prints one JSON object, with the median of each side's
medians in microseconds. It needs the packages in tests/python/requirements/mdf.txt.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7


def leapp_step(bundle: Path, observations: object, steps: int) -> float:
    import torch
    from leapp import InferenceManager

    manager, times = InferenceManager(str(bundle)), []
    feeds = [{"pre/obs": row} for row in torch.as_tensor(observations)]
    for step in range(steps):
        inputs = feeds[step % len(feeds)]
        start = time.perf_counter()
        manager.run_policy(inputs)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def race(steps: int) -> dict[str, object]:
    from support import bundles, tool

    bundle = bundles.create(*bundles.WIRES, pre=bundles.PRE, policy=bundles.POLICY)
    inputs = bundles.episode()
    bundles.assert_same(bundles.ours(bundle, inputs), bundles.theirs(bundle, inputs))
    words = ("bundle", "run", bundle, "--inputs", "episode.npz", "--steps", steps, "--json")
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(json.loads(tool.run(*words).stdout)["median_step"])
        theirs.append(leapp_step(bundle, inputs["pre/obs"], steps))
    own, peer = statistics.median(ours), statistics.median(theirs)
    return {"graphlathe": round(own, 1), "leapp": round(peer, 1), "share": round(own / peer, 2)}


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    os.environ |= {"GRAPHLATHE": str(Path(sys.argv[1]).resolve()), "ORT_DISABLE_TELEMETRY": "1"}
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python"))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print(json.dumps(race(int(sys.argv[2]) if sys.argv[2:] else 5000)))
