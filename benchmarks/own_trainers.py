"""The two scripts of docs/own-trainer.md, over seeds. Prints each policy's return on the episodes of `resim eval`.

python benchmarks/own_trainers.py [FIRST_SEED [SEED_COUNT]]
"""

import re
import sys
import time
from pathlib import Path

import torch

PAGE = Path(__file__).parents[1] / "docs/own-trainer.md"


def main(first_seed: int = 1, seed_count: int = 5) -> None:
    torch.set_num_threads(1)
    names = {"__name__": "example"}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```$", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)), names)
    for trainer in ("train_own_ppo", "train_sb3_ppo"):
        for seed in range(first_seed, first_seed + seed_count):
            start, policy = time.process_time(), names[trainer](seed)
            seconds, result = time.process_time() - start, names["evaluate"](policy, names["make_env"])
            print(f"{trainer}, seed {seed}: return {result.mean_return:.1f} after {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
