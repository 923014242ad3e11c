"""The fast decode loop: each replay is a step and a choice of token, and the host reads the tokens one step behind."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.generation import MaxTimeCriteria, StopStringCriteria

from .cache_rwkv7 import Rwkv7Cache
from .decoder_rwkv7 import Decoder, bucket, decoder_under
from .graphs_rwkv7 import GRAPH_LOCK, capture
from .inputs_rwkv7 import Tokens
from .inspection_rwkv7 import Snapshot
from .linear_rwkv7 import linear
from .processors_rwkv7 import Stops, TurnEnd
from .rwkv7_step_settings import SHORT_PROMPT
from .sampling_rwkv7 import IDLE, RING, SUPPORTED, Sampling, read_sampling

if TYPE_CHECKING:
    from .rwkv7_step import Step

HOST_CRITERIA = (MaxTimeCriteria, StopStringCriteria, TurnEnd)  # These work on the host's copy of the ids.
SMALLEST_SHRINK = 16  # Below this many rows, a smaller graph is hardly faster.


@dataclass
class Call:
    """One call of greedy search or sampling, once its prompt has been read."""

    prompt: Tensor
    logits: Tensor  # for the first new token
    cache: Rwkv7Cache
    cache_is_kept: bool  # whether the caller will see it again
    processors: list
    stops: Stops
    do_sample: bool
    pad: int
    streamer: Any

    @property
    def is_stock(self) -> bool:
        """Whether each processor and criterion is a known one, so that none can change the model between steps."""
        return set(map(type, [*self.processors, *self.stops.others])) <= {*SUPPORTED, *HOST_CRITERIA}


def compile_side_by_side(model: Any, rows: int) -> None:
    """On a cold start, a thread compiles the step's kernels, on idle rows, while this one compiles the prompt's."""
    decoder = decoder_under(model)
    if decoder is None or decoder.compiled or decoder.device.type != "cuda":
        return
    from .rwkv7_triton_sampling import Sampler

    def idle_step() -> None:
        with torch.cuda.device(decoder.device):
            step, vocab_size = decoder.new_step(model.base_model, bucket(rows), 1), model.config.vocab_size
            step.run()
            Sampler(step.ids, step.slots, vocab_size).choose(step.output.new_empty(len(step.slots), vocab_size))

    decoder.compiled = True
    with GRAPH_LOCK, ThreadPoolExecutor(1) as pool:
        job = pool.submit(idle_step)
        for tokens in SHORT_PROMPT, SHORT_PROMPT + 1:  # one length for each tiling
            cu_seqlens = torch.tensor([0, tokens], dtype=torch.int32, device=decoder.device)
            model.base_model._run_blocks(decoder.embed(cu_seqlens.new_zeros(1, tokens)), cu_seqlens, [])
        job.result()


def decode_on_device(model: Any, call: Call) -> Tensor | None:
    """Returns the sequences, or None if this loop cannot serve the call."""
    prompt, logits, (limit, eos, watchers) = call.prompt, call.logits, call.stops
    if call.cache.tape is not None or not call.is_stock:
        return None
    decoder = decoder_under(model)
    if decoder is None or logits.device != decoder.device:
        return None
    if (sampling := read_sampling(prompt, logits, call.processors, eos, call.do_sample)) is None:
        return None

    # A step that starts before the host's verdict cannot be taken back, which matters only if the cache is kept.
    run_ahead = not (watchers and call.cache_is_kept)
    ids, length = prompt.to("cpu", torch.long), prompt.shape[1]
    live = torch.ones(len(ids), dtype=torch.bool, device="cpu")

    with Run(model, decoder, call.cache, sampling) as run:
        run.start(logits)
        while True:
            if run_ahead and length + 1 < limit:
                run.launch()
            tokens = run.collect().where(live, call.pad)
            if length == ids.shape[1]:
                ids = F.pad(ids, (0, min(limit - length, max(length, 1024))))
            ids[:, length] = tokens
            length += 1
            live = live & ~torch.isin(tokens, eos)
            if watchers and (stopped := live & watchers(ids[:, :length], None)).any():
                live = live & ~stopped
                run.stop(stopped)
            if call.streamer is not None:
                call.streamer.put(tokens)
            if length >= limit or not live.any():
                return ids[:, :length].contiguous().to(prompt.device)
            run.shrink(live)
            if not run_ahead:
                run.launch()


class Stage:
    """The graph for one batch size: the fused step, the head, and the choice of each row's next token."""

    def __init__(self, step: "Step", head: torch.nn.Module, config: Any) -> None:
        from .rwkv7_triton_sampling import Sampler

        sampler = Sampler(step.ids, step.slots, config.vocab_size)

        def advance() -> None:
            step.run()
            with torch.autocast("cuda", enabled=False):
                sampler.choose(linear(head, step.output[:, 0], config.backend))

        self.step, self.sampler, self.head = step, sampler, (head, Snapshot(head))  # The graph reads its weights.
        self.replay = capture(advance, step.ids.device)


class Run(ExitStack):
    """One call's use of the graphs. However it ends, the cache records just the tokens that it was fed."""

    def __init__(self, model: Any, decoder: Decoder, cache: Rwkv7Cache, sampling: Sampling) -> None:
        super().__init__()
        self.model, self.decoder, self.cache, self.sampling = model, decoder, cache, sampling
        self.rows = torch.arange(cache.batch_size, device="cpu")  # The cache's row at each place in the graph.
        self.chosen: list[Tensor] = []
        self.pending: deque[torch.cuda.Event | None] = deque()

    def _borrow(self, rows: int) -> Stage:
        model, rows = self.model, bucket(rows)

        def build() -> Stage:
            return Stage(self.decoder.new_step(model.base_model, rows, 1), model.head, model.config)

        head = Snapshot(model.head)
        stage = self.enter_context(self.decoder.steps.borrow((rows, head.marks, [*map(id, head.members)]), build))
        stage.sampler.load(self.sampling)
        return stage

    def start(self, logits: Tensor) -> None:
        self.enter_context(torch.cuda.device_of(logits))
        self.stage = self._borrow(len(self.rows))
        self.callback(self._settle)
        self.stage.step.load(self.decoder.addresses(self.cache), torch.zeros_like(self.rows)[:, None], None)
        self.stage.sampler.choose(logits.to(self.stage.step.output.dtype).contiguous())
        self._mark()

    def launch(self) -> None:
        self.stage.replay()
        self._mark()

    def _mark(self) -> None:
        device = self.decoder.device
        self.pending.append(torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None)

    def collect(self) -> Tensor:
        """Waits for the oldest choice under way. Rows that had finished show `IDLE`."""
        if (event := self.pending[0]) is not None:
            event.synchronize()
        written = self.sampling.ring[len(self.chosen) % RING]
        self.chosen.append(written.clone())
        self.pending.popleft()
        written.fill_(IDLE)
        return self.chosen[-1]

    def stop(self, rows: Tensor) -> None:
        slots = self.stage.step.slots[: len(self.rows)]
        slots.masked_fill_(rows[self.rows].to(slots.device, non_blocking=True), IDLE)

    def shrink(self, live: Tensor) -> None:
        """Moves to a graph of at most half the size, once the live rows fit in one. The states stay where they are."""
        if len(self.rows) <= SMALLEST_SHRINK:
            return
        rows = max(int(live.sum()), SMALLEST_SHRINK)
        if 2 * bucket(rows) <= bucket(len(self.rows)):
            places = live[self.rows].nonzero()[:, 0]
            old, self.stage, self.rows = self.stage, self._borrow(rows), self.rows[places]
            places = places.to(self.decoder.device, non_blocking=True)
            self.stage.step.take_over(old.step, places)
            self.stage.sampler.steps.copy_(old.sampler.steps.max())

    def _settle(self) -> None:
        while self.pending:
            self.collect()
        if len(self.chosen) > 1:
            chosen = torch.stack(self.chosen, dim=1)
            fed = chosen[:, 1:] != IDLE  # A token was fed if its row went on to choose another.
            width = int(fed.any(0).sum())
            self.cache.advance(Tokens(chosen[:, :width], chosen[:, :width], fed[:, :width]))
