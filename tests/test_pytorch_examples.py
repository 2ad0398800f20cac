"""The examples on real models, in training, and in several processes. Each checks itself."""

import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from .conformance.support import for_each

torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[1] / "examples" / "pytorch"


@pytest.mark.cover(at_most=0)
@for_each("name", ["train", "resnet50", "gpt2"])
def test_example(name, request):
    if name != "train" and not os.environ.get("CUBELET_TEST_NETWORK"):
        pytest.skip("it downloads a model; set CUBELET_TEST_NETWORK=1")
    request.addfinalizer(partial(setattr, torch.backends.cudnn.conv, "fp32_precision", "tf32"))
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    if name != "train":
        assert pytest.importorskip("cubelet.torch").coverage(names["model"]) == {}


@pytest.mark.cover(at_most=0)
@for_each("ranks, gpus", [(2, ""), (1, "0")])
def test_tensor_parallel_ranks_share_one_cold_cache(ranks, gpus, tmp_path):
    if gpus and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        EXAMPLES / "tensor_parallel.py",
    ]
    settings = {"CUBELET_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": gpus}
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"on {'cuda:0' if gpus else 'cpu'}: the result") == ranks
    assert any(path.is_file() for path in tmp_path.rglob("*"))
