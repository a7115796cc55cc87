"""Two CPU processes on loopback against one."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, cli_json, close, saved_weights


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run([*launch, *map(str, arguments)], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_the_trainers():
    import distributed_cases

    torchrun(ROOT / "integration_tests" / "distributed_cases.py")
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    for name, alone in distributed_cases.comparable().items():
        close(first["comparable"][name], alone, 2e-4)
    close(first["random"]["own flat"], distributed_cases.own_loop("flat", alone=True), 2e-3)
    assert first["seen"] == [16, 16, 16, 16, 12] and second["seen"] == [16, 16, 16, 16, 11]
    assert first["history"] == second["history"] and any(record["guard_steps"] for record in first["history"])
    for kind in ("comparable", "random"):
        close(first[kind], second[kind], 0)
    assert torch.equal(first["random"]["resumed"], first["random"]["whole"])


def test_the_command_line():
    settings = ["--model", "mlp", "--epochs", 2, "--set", "optimizer=sgd", "--lr", 0.02, "--set", "model.width=16"]
    alone = cli_json("fit", *settings, "--out", "one")
    together = json.loads(torchrun("-m", "art_flat_cli", "fit", *settings, "--out", "two", "--json"))
    close(saved_weights("two"), saved_weights("one"), 2e-3)
    assert together["evaluation"]["settings"]["processes"] == 2 and together["fgsm"] == pytest.approx(
        alone["fgsm"], abs=0.01
    )
    assert len(Path("two/history.jsonl").read_text().splitlines()) == 2
    sharded = json.loads(torchrun("-m", "art_flat_cli", "evaluate", "two", "-n", 80, "--json"))
    assert sharded["robust"] == pytest.approx(cli_json("evaluate", "two", "-n", 80, "--restart")["robust"], abs=0.013)


THREADS_AT_EXIT = """
import atexit, os, pathlib

def note():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path("threads" + os.environ["RANK"]).write_text("".join(names))

atexit.register(note)
from art_flat.runs import fit
run = fit(model="mlp", epochs=1, out="run", extras=False, verbose=False)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_exchanging_thread_outlives_the_script():
    """One that does can abort the process as Python shuts down, so that a finished job is reported as failed."""
    Path("script.py").write_text(THREADS_AT_EXIT)
    torchrun("script.py")
    for rank in range(2):
        names = Path(f"threads{rank}").read_text()
        assert names and "gloo" not in names
