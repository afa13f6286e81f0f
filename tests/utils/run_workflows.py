"""A script for `torchrun` that runs several workflows in one process group, so that they share the start-up time.

Usage: run_workflows.py FILE, where the JSON file lists the keyword arguments of each call of `monai.bundle.run`.
"""

import json
import sys
from pathlib import Path

import monai.bundle
import torch.distributed as dist


def main(workflows_path):
    dist.init_process_group("gloo")
    for arguments in json.loads(workflows_path.read_text()):
        monai.bundle.run(**arguments)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
