"""A Hydra app, to be swept by its joblib launcher."""

import argparse
import json

import hydra
from hydra.core.hydra_config import HydraConfig

# Hydra 1.3 has a help text that argparse rejects from Python 3.14 on.
argparse.ArgumentParser._check_help = lambda *_: None


@hydra.main(version_base=None)
def main(config):
    train = __import__(config.workload).train
    with open(f"{HydraConfig.get().runtime.output_dir}/result.json", "w", buffering=1) as file:
        for result in train({"x": config.index / config.trials, "results": config.results}):
            file.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
