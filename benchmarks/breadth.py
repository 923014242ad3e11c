"""Times every feature through each interface, on small and large inputs that nothing was tuned to, and checks each.

    python benchmarks/breadth.py --size 1.5B

Each interface has a process of its own. They rehearse side by side, which compiles the kernels and checks the outputs,
and are then timed one at a time. A time is the median of the calls that start within 0.15 s. The new processes in the
last rows run side by side, one for every two cores. The cases are in breadth_cases.py; the endpoint's need `openai`.
"""

import argparse
import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from breadth_cases import INTERFACES, Case, Setup, free_port, new_processes, serving
from common import DEVICE, SHAPES, hardware, print_header, print_row, seconds, synthetic_model
from transformers.utils import logging

import rwkv7

PATIENCE = 0.15  # seconds
NEW_PROCESS = "new process"
Row = tuple[str, str, float | str, str, str]
cases: list[tuple[Case, str | None]] = []  # With the rehearsal's verdicts. Each interface's process has its own.


def fault(error: BaseException) -> str:
    traceback.print_exception(error, limit=-4)
    return f"FAILED: {error!r:.150}".replace("|", "/")


@torch.no_grad()
def time_case(case: Case, verdict: str | None = None) -> Row:
    """Checks the case too, unless there is a verdict already. One that fails its check keeps its time."""
    outputs, times = [], []
    try:
        while sum(times) < PATIENCE and len(times) < 9:
            outputs.clear()
            times.append(seconds(lambda: outputs.append(case.run())))
        verdict = verdict or ("ok" if case.check(outputs[0]) else "FAILED: wrong output")
    except Exception as error:
        verdict = fault(error)
    if not times:
        return case.feature, case.input, "", "", verdict
    median = statistics.median(times)
    rate = f"{case.tokens / median:,.0f}" if case.tokens else ""
    return case.feature, case.input, 1e3 * median, rate, verdict


@torch.no_grad()
def rehearse(interface: str, setup: Setup) -> None:
    for case in INTERFACES[interface](setup):
        cases.append((case, time_case(case)[-1] if case.rehearse else None))


def time_cases() -> list[Row]:
    return [time_case(case, verdict) for case, verdict in cases]


def quieten() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def write_checkpoints(setup: Setup) -> None:
    model = synthetic_model(setup.size, tuned_state=True)
    tensors = {name.removeprefix("rwkv7."): x.cpu() for name, x in model.state_dict().items()}
    torch.save({name: tensors.pop(name) for name in list(tensors) if name.endswith("time_state")}, setup.state)
    torch.save(tensors, setup.pth)
    rwkv7.convert(setup.pth, setup.folder)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    gpu, interfaces = DEVICE == "cuda", [*INTERFACES, NEW_PROCESS]
    parser.add_argument("--size", choices=SHAPES, default="1.5B" if gpu else "0.1B")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rows", type=int, default=37 if gpu else 5, help="in a large batch")
    parser.add_argument("--length", type=int, default=20_011 if gpu else 701, help="tokens in a long text")
    parser.add_argument("--new", type=int, default=101 if gpu else 23, help="tokens in a long reply")
    parser.add_argument("--interfaces", nargs="+", choices=interfaces, default=interfaces, metavar="NAME")
    return parser.parse_args()


def main() -> None:
    args, start, verdicts = parse_arguments(), time.perf_counter(), []

    def report(interface: str, rows: Callable[[], list[Row]]) -> None:
        try:
            results = rows()
        except Exception as error:
            results = [("", "", "", "", fault(error))]
        for row in results:
            print_row(interface, *row)
            verdicts.append(row[-1])

    quieten()
    os.environ["TQDM_DISABLE"] = "1"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        setup = Setup(scratch, args.size, args.dtype, args.rows, args.length, args.new, free_port())
        workers = {}
        for name in filter(INTERFACES.__contains__, args.interfaces):
            os.environ["HF_MODULES_CACHE"] = str(scratch / name)  # Processes would race to fill a shared one.
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            workers[name].submit(quieten)  # It imports while this process writes.
        write_checkpoints(setup)
        if "endpoint" in workers:
            stack.enter_context(serving(setup, setup.port))
        written = time.perf_counter()
        rehearsals = {name: worker.submit(rehearse, name, setup) for name, worker in workers.items()}
        faults = {name: rehearsal.exception() for name, rehearsal in rehearsals.items()}
        print(f"{hardware()}, {args.size}, {args.dtype}.", end=" ")
        print(f"Set up in {written - start:.0f} s, and rehearsed in {time.perf_counter() - written:.0f} s.")

        print_header("Interface", "Feature", "Input", "ms", "Tokens/s", "Check")
        for name, worker in workers.items():
            report(name, lambda worker=worker: worker.submit(time_cases).result())
            if faults[name]:
                report(name, rehearsals[name].result)
            worker.shutdown()  # Its models go, since together they fill the card.
        with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
            if NEW_PROCESS in args.interfaces:
                for job in [pool.submit(time_case, case) for case in new_processes(setup)]:
                    report(NEW_PROCESS, lambda job=job: [job.result()])
    print(f"\n{verdicts.count('ok')} of {len(verdicts)} rows are right, after {time.perf_counter() - start:.0f} s.")
    raise SystemExit(set(verdicts) != {"ok"})


if __name__ == "__main__":
    main()
