"""Every check that needs a GPU, in slices of under ten minutes. Run it again until it says that all have run.

A check's output goes to NAME.log in --out, or to NAME.failed; delete either to repeat the check. Training and
evaluation that a slice cuts short are resumed by the next.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent


class Check(NamedTuple):
    goal: str
    arguments: str
    """To Python."""
    minutes: float
    """It starts only with this much of the slice left, as a cut would spoil its timing. These are estimates."""
    resumes: bool = False


def checks(data: str, out: Path) -> dict[str, Check]:
    command, scripts, data = "-m art_flat_cli", shlex.quote(str(ROOT / "benchmarks")), shlex.quote(data)
    runs, tests = shlex.quote(str(out)), shlex.quote(str(ROOT / "integration_tests/test_cuda.py"))
    wide = "--recipe flat-paper --method fgsm --eps 16/255 --epochs 12 --lr 0.2 --set schedule=one-cycle"
    single_step = " ".join(f"--only {name}" for name in ("FGSM", "FastAT", "StableAT", "GradAlign", "FLAT"))
    table = f"{command} compare flat-table1 --quiet --data {data} --seeds 0 -n 1000 {single_step} --out {runs}/table1"

    def fit(name: str, goal: str, minutes: float, settings: str = "") -> dict[str, Check]:
        arguments = f"fit --quiet --resume --data {data} {settings or f'--recipe {name}'} --out {runs}/{name}"
        return {name: Check(goal, f"{command} {arguments}", minutes, resumes=True)}

    def evaluate(name: str, goal: str, suite: str) -> dict[str, Check]:
        arguments = f"{command} evaluate --quiet {runs}/{name} --attacks {suite}"
        return {f"{name}-{suite}": Check(goal, arguments, 1, resumes=True)}

    def script(name: str, goal: str, minutes: float, arguments: str) -> dict[str, Check]:
        return {name: Check(goal, f"{scripts}/{arguments}", minutes)}

    # Those down to flat-paper take about twenty minutes, and settle the most.
    found = {"tests": Check("no failures", f"-m pytest -q -n 0 {tests}", 3)}
    found |= fit("cifar10", "120 s of training, 80% clean and 50% robust", 3.5)
    found |= script("speed", "4× the faster torchattacks loop, and 1.5× its memory at most", 3, "speed.py --epochs 1")
    found |= fit("collapse", "PGD accuracy near 0", 1, f"{wide} --guard none")
    found |= fit("collapse-guarded", "PGD accuracy of 25% or more", 2, wide)
    found |= fit("flat-paper", "81.5% clean and 47.5% PGD in under 240 s", 4)
    found |= evaluate("cifar10", "50% robust, and within 0.5 points of triage", "apgd")
    loop = f"peer_loop.py --data {data} --bfloat16 1 --seconds 120 --out {runs}/peer.pt"
    found |= script("peer", "120 s of training", 2.5, loop)
    found |= fit("cifar10-quick", "20 s of training, 77% clean", 1) | evaluate("cifar10-quick", "43.5% robust", "apgd")
    entries = " ".join(f"{name}={runs}/{name}" for name in ("cifar10-quick", "cifar10", "peer.pt"))
    found |= script("race", "the peer is behind", 1, f"race.py --data {data} --entries {entries} --out {runs}/race.png")
    found |= script("autoattack-speed", "2× as fast, within 0.3 points", 6, f"autoattack.py --run {runs}/cifar10")
    healthy = f"guard_cost.py --data {data} --model resnet18 --limit 50000 --eps 0.008"
    found |= script("guard-cost", "5% at most", 6, healthy)
    found |= script("methods", "no ratio above 1.25", 4, "methods.py")
    found |= evaluate("cifar10", "50% robust", "autoattack")
    found |= fit("cifar10-best", "480 s of training, 82% clean", 9) | evaluate("cifar10-best", "52.5% robust", "apgd")
    return found | {"table1": Check("the paper's figures, in brackets", table, 3, resumes=True)}


def run(check: Check, log: Path, seconds: float) -> int | None:
    """The check's exit status, or None if the time ran out. Its output is added to ``log`` as it comes."""
    started, status = time.monotonic(), None
    with log.open("a", buffering=1, encoding="utf-8") as output:
        output.write(f"Goal: {check.goal}\n$ python {check.arguments}\n")
        command = [sys.executable, "-u", *shlex.split(check.arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            with suppress(ProcessLookupError):  # Its own children would keep the GPU busy.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        ending = "was cut off after" if status is None else "took"
        output.write(f"The whole command {ending} {time.monotonic() - started:.1f} s.\n")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="CIFAR-10 by name, or as an .npz file")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-checks"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", nargs="+", metavar="NAME", choices=checks("", Path()), help="any of: %(choices)s")
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU, to try the commands")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU. To try the commands on the CPU, add --rehearse and another --out.")
    out, deadline, first = options.out, time.monotonic() + 60 * options.minutes, True
    out.mkdir(parents=True, exist_ok=True)
    chosen = {name: check for name, check in checks(options.data, out).items() if name in (options.only or [name])}
    again = "This slice is over. Run the same command again."
    for name, check in chosen.items():
        running, passed, failed = (out / f"{name}.{state}" for state in ("running", "log", "failed"))
        if passed.exists() or failed.exists():
            continue
        if not first and deadline - time.monotonic() < 60 * check.minutes:
            sys.exit(again)
        print(f"\n== {name}", flush=True)
        status = run(check, running, deadline - time.monotonic())
        print(running.read_text(encoding="utf-8"), flush=True)
        # One that a whole slice cannot hold, and that starts afresh each time, would block all the rest.
        if status is None and (check.resumes or not first):
            sys.exit(again)
        running.rename(passed if status == 0 else failed)
        first = False
    if failures := [name for name in chosen if (out / f"{name}.failed").exists()]:
        sys.exit(f"All checks have run, but these did not finish: {', '.join(failures)}.")
    print(f"All checks have run. Compare each log in {out} with the goal at its top.")


if __name__ == "__main__":
    main()
