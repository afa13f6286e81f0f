"""The time of MONAI Label's /infer, against the same inference in process. It needs MONAI Label's environment.

python -m benchmarks.monai_label DATA
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import requests

from benchmarks import inputs
from benchmarks.inference import run_inference
from benchmarks.timing import Workload, measure_after_warmup, print_results
from bundles.config.catalog import BUNDLES_DIR
from bundles.models.store import load_model
from bundles.utils.device import get_default_device
from bundles.utils.process import keep_freed_memory

_STARTUP_TIMEOUT_SECONDS = 180
_REQUEST_TIMEOUT_SECONDS = 300


@contextmanager
def start_server(studies_dir: Path, work_dir: Path) -> Iterator[str]:
    """Run `medseg label` offline in `work_dir` on a free local port, and yield its URL.

    Raises:
        RuntimeError: if the server exits or does not respond. The message holds the end of its log.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    log_path = work_dir / "server.log"
    command = [sys.executable, "-m", "bundles.cli", "label", "--studies", str(studies_dir), "--port", str(port)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, cwd=work_dir, env=environment, stdout=log_file, stderr=log_file, start_new_session=True
        )
    try:
        _wait_until_ready(process, url, log_path)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_ready(process: subprocess.Popen[bytes], url: str, log_path: Path) -> None:
    """Poll the server's /info until it responds."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            requests.get(f"{url}/info/", timeout=_REQUEST_TIMEOUT_SECONDS).raise_for_status()
            return
        time.sleep(0.5)
    raise RuntimeError(f"The server at {url} did not start. Its log ends with:\n{log_path.read_text()[-3000:]}")


def request_mask(url: str, bundle_name: str, study_id: str, as_nrrd: bool = True, device: str = "cpu") -> bytes:
    """Return the content of the mask file from /infer.

    Args:
        url: the server's URL.
        bundle_name: the model to run.
        study_id: the name of the study's file, without suffixes.
        as_nrrd: request NRRD, as 3D Slicer does. Otherwise the request names no format.
        device: the device for the network.
    """
    options = {"device": device, "result_dtype": "uint8", "result_compress": False}
    if as_nrrd:
        options["result_extension"] = ".nrrd"
    form = {"params": json.dumps(options)}
    query = {"image": study_id, "output": "image"}
    response = requests.post(f"{url}/infer/{bundle_name}", form, params=query, timeout=_REQUEST_TIMEOUT_SECONDS)
    response.raise_for_status()
    return response.content


def main(data_dir: Path, work_dir: Path) -> None:
    """Print both times for a CT and for a dermoscopy image."""
    keep_freed_memory()
    studies_dir = work_dir / "studies"
    studies_dir.mkdir()
    ct_path, _ = inputs.write_ct_case(data_dir, 131, work_dir)
    (photograph_path,) = inputs.write_photographs(data_dir, 1, (1024, 768), work_dir).glob("images/*")
    study_paths = {
        "fif_unet_synapse": ct_path.rename(studies_dir / "ct.nii.gz"),
        "fm_unet_isic": photograph_path.rename(studies_dir / "skin.jpg"),
    }
    with start_server(studies_dir, work_dir) as url:
        for bundle_name, path in study_paths.items():
            model = load_model(BUNDLES_DIR / bundle_name / "models")
            study_id = path.name.split(".")[0]
            workloads: dict[str, Workload] = {
                "in process": partial(run_inference, bundle_name, model, path, work_dir),
                "/infer": partial(request_mask, url, bundle_name, study_id, device=str(get_default_device())),
            }
            print_results(path.name, measure_after_warmup(workloads, 5))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_dir:
        main(Path(sys.argv[1]).resolve(), Path(temporary_dir))
