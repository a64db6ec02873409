"""A bare fork loop that writes each trial's results: WORKLOAD TRIALS RESULTS."""

import json
import os
import sys

train = __import__(sys.argv[1]).train
trials, results = map(int, sys.argv[2:])
for index in range(trials):
    if index >= 2:
        assert os.wait()[1] == 0
    if os.fork() == 0:
        os.mkdir(f"{index}")
        with open(f"{index}/result.json", "w", buffering=1) as file:
            for result in train({"x": index / trials, "results": results}):
                file.write(json.dumps(result) + "\n")
        os._exit(0)
for _ in range(min(2, trials)):
    assert os.wait()[1] == 0
