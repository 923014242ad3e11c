"""Searches the decode step's launch settings on this card, one launch at a time, timing whole layers under a graph.

    python benchmarks/sweep.py --sizes 0.1B 1.5B --batches 1 8 32

`rwkv7_step_settings.plan` condenses the results. A setting is only accepted if the step's output still agrees.
"""

import argparse
import functools
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from common import FORMATS, SHAPES, quantize, relative_error, synthetic_model
from triton.runtime.errors import OutOfResources

from rwkv7 import Rwkv7Cache, Rwkv7Config, Rwkv7Model
from rwkv7.decoder_rwkv7 import Decoder, make_column_major
from rwkv7.graphs_rwkv7 import capture
from rwkv7.rwkv7_step import Step
from rwkv7.rwkv7_step_settings import Launch, Plan

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from compile_ahead import compiling_for

GAIN = 0.998  # A change must beat the noise.


def vary(launch: Launch, **choices: tuple[int, ...]) -> list[Launch]:
    return [
        launch._replace(**dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())
    ]


def candidates(site: str, launch: Launch, width: int, tokens: int, itemsize: int) -> list[Launch | None]:
    if site == "wkv":
        return vary(launch, warps=(4, 8, 16) if tokens == 1 else (1, 2, 4))
    if site == "mix":
        return vary(launch, warps=(4, 8, 16))
    if tokens == 1:
        return one_token_candidates(site, launch, width, itemsize)
    return matmul_candidates(site, launch, width, tokens, itemsize)


def one_token_candidates(site: str, launch: Launch, width: int, itemsize: int) -> list[Launch | None]:
    if site == "value":
        return vary(launch, outputs=(8, 16, 32), warps=(4, 8))
    outputs = {"rkv": 3.25, "low_rank_in": 0.25, "output": 1, "key": 4}[site] * width
    tiles = vary(
        launch, outputs=(2, 4, 8, 16), tiles=(1, 2, 3, 4, 6, 8, 12, 16), warps=(8, 16) if width > 2048 else (4, 8)
    )
    tiles = [x for x in tiles if 24 <= itemsize * x.outputs * width // (32 * x.warps) <= 256]
    return [x for x in tiles if 90 <= outputs / (x.outputs * x.tiles) <= 530]


def matmul_candidates(site: str, launch: Launch, width: int, tokens: int, itemsize: int) -> list[Launch | None]:
    """Tilings that give the card about one or two programs a processor, each with half or all of its shared memory."""
    outputs = {"rkv": 3.25 * width, "low_rank_in": 512, "low_rank_out": 4 * width, "key": 4 * width}.get(site, width)
    parts = (1, 2, 4, 8) if site in ("output", "value") else (1,)
    blocks = [block for block in (16, 32, 64, 128, 256) if min(tokens / 2, 32) <= block <= max(tokens, 16)]
    inputs = (32, 64) if site == "low_rank_out" else (128, 256) if tokens * itemsize <= 64 else (64, 128)
    found = []
    for x in vary(launch, tokens=blocks, outputs=(32, 64, 128), inputs=inputs, parts=parts):
        programs = outputs / x.outputs * x.parts * -(-tokens // x.tokens)
        if (64 <= programs <= 264 or (x.tokens * x.outputs >= 128 * 128 and x.parts == 1 and programs > 64)) and (
            x.outputs >= 64 or width <= 1024
        ):
            for memory in (100 << 10, 200 << 10) if programs <= 132 else (100 << 10,):
                stages = min(
                    memory // ((2 * x.tokens + itemsize * x.outputs) * x.inputs), 3 if site == "low_rank_out" else 6
                )
                found += [x._replace(stages=stages, warps=8 if x.tokens * x.outputs > 8192 else 4)] * (stages >= 3)
    return [*dict.fromkeys(found), *([None] if site in ("rkv", "output", "key") and itemsize == 2 else [])]


@functools.cache
def shadow(settings: tuple, kind: str | None, capability: int) -> tuple:
    """In a compiling process: one layer without storage."""
    compiling = compiling_for(capability)
    compiling.__enter__()
    with torch.device("meta"):
        model = Rwkv7Model(Rwkv7Config(**dict(settings), num_hidden_layers=1)).bfloat16()
    quantize(model, kind)
    make_column_major(model)
    return model, compiling


def compile_plan(settings: tuple, kind: str | None, capability: int, rows: int, plan: Plan) -> None:
    model, _ = shadow(settings, kind, capability)
    step = Step(model, model.emb.weight, rows, 1)
    step.plan = plan
    step.run()


class Case:
    def __init__(self, model: Rwkv7Model, kind: str | None, decoder: Decoder, rows: int) -> None:
        config, self.kind, self.layers = model.config, kind, len(model.blocks)
        self.settings = tuple((k, v) for k, v in config.to_dict().items() if k.endswith(("rank_dim", "_size")))
        self.start, self.ids, self.decoder = Rwkv7Cache(), torch.randint(config.vocab_size, (rows, 1)), decoder
        config.backend = "torch"
        with torch.no_grad():
            model(self.ids.cuda(), cache=self.start)
            self.expected = model(self.ids.cuda(), cache=self.start.copy()).last_hidden_state
        config.backend = "auto"
        self.step = Step(model, decoder.table, rows, 1)

    def graph(self, plan: Plan) -> tuple:
        self.step.plan, cache = plan, self.start.copy()
        self.step.load(self.decoder.addresses(cache), self.ids, None)
        replay = capture(self.step.run, self.decoder.device)
        if not relative_error(self.step.output, self.expected) < 0.05:
            raise AssertionError(f"wrong output from {plan}")
        return replay, cache

    def microseconds(self, plan: Plan) -> float:
        """For one layer."""
        try:
            replay, _cache = self.graph(plan)
        except OutOfResources:
            return float("inf")
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
        if torch.cuda.memory_reserved() > 40e9:
            torch.cuda.empty_cache()
        return sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))[2] * 1e3 / self.layers


def search(case: Case, compilers: ProcessPoolExecutor, sites: list[str]) -> list[str]:
    rows, width = case.step.output.shape[0], case.step.output.shape[2]
    major, minor = torch.cuda.get_device_capability()
    compile_one = functools.partial(compile_plan, case.settings, case.kind, 10 * major + minor, rows)
    best = case.step.plan
    fastest = case.microseconds(best)
    log = [f"start {fastest:.2f} us a layer"]
    for site in sites:
        if in_use(best, site, case.kind is not None):
            launches = candidates(site, getattr(best, site), width, rows, 1 if case.kind else 2)
            plans = [best._replace(**{site: launch}) for launch in launches]
            list(compilers.map(compile_one, plans))
            ranked = sorted((case.microseconds(plan), i) for i, plan in enumerate(plans))
            log.append(f"  {site}: " + "; ".join(f"{t:.2f} {launches[i] and tuple(launches[i])}" for t, i in ranked))
            if ranked and ranked[0][0] < GAIN * fastest:
                fastest, best = ranked[0][0], plans[ranked[0][1]]
    case.step.plan = best
    return [*log, f"best {fastest:.2f} us: " + ", ".join(f"{k}={v and tuple(v)}" for k, v in best._asdict().items())]


def in_use(plan: Plan, site: str, quantized: bool) -> bool:
    merged = site == "low_rank_in" and plan.rkv and not quantized
    return bool(getattr(plan, site)) and not merged and (site != "value" or bool(plan.key))


def build_cases(sizes: list[str], batches: list[int], kind: str | None) -> dict[str, Case]:
    cases = {}
    for size in sizes:
        # Enough layers to overflow the L2 cache several times.
        layers = 12 if SHAPES[size][1] <= 1024 else 6
        model = synthetic_model(size, num_hidden_layers=layers, vocab_size=1024).rwkv7
        quantize(model, kind)
        decoder = Decoder(model)
        cases |= {f"{size}, batch {rows}": Case(model, kind, decoder, rows) for rows in batches}
    return cases


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=["0.1B", "1.5B", "7.2B"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32, 128, 512])
    parser.add_argument("--quantize", choices=FORMATS)
    sites = ["wkv", "mix", "rkv", "low_rank_in", "low_rank_out", "output", "value", "key"]
    parser.add_argument("--sites", nargs="+", choices=sites, default=sites)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as compilers:
        compilers.submit(int).result()  # Forks them all before CUDA starts.
        cases = build_cases(args.sizes, args.batches, args.quantize)
        print(f"Each setting is {Launch._fields}")
        for name, case in cases.items():
            print("", name, *search(case, compilers, args.sites), sep="\n", flush=True)


if __name__ == "__main__":
    main()
