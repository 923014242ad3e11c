"""The fast decode loop: each replay is a step and a choice of token, and the host reads the tokens one step behind."""

from collections import deque
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria

from .cache_rwkv7 import Rwkv7Cache
from .decoder_rwkv7 import Decoder, bucket, decoder_under
from .graphs_rwkv7 import capture
from .inputs_rwkv7 import Tokens
from .inspection_rwkv7 import Snapshot
from .processors_rwkv7 import TurnEnd
from .sampling_rwkv7 import IDLE, RING, Sampling, read_sampling

if TYPE_CHECKING:
    from .rwkv7_step import Step

DEVICE_CRITERIA = (MaxLengthCriteria, EosTokenCriteria)
HOST_CRITERIA = (MaxTimeCriteria, StopStringCriteria, TurnEnd)  # These work on the host's copy of the ids.
SMALLEST_SHRINK = 16  # Below this many rows, a smaller graph is hardly faster.


def decode_on_device(
    model: Any,
    prompt: Tensor,
    logits: Tensor,
    cache: Rwkv7Cache,
    cache_is_kept: bool,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: Any,
) -> Tensor | None:
    """Continues from the prompt's last `logits`. Returns the sequences, or None if this loop cannot serve the call."""
    if cache.tape is not None or any(type(c) not in DEVICE_CRITERIA + HOST_CRITERIA for c in criteria):
        return None
    decoder = decoder_under(model)
    if decoder is None or logits.device != decoder.device:
        return None
    if (sampling := read_sampling(prompt, logits, processors, criteria, config.do_sample)) is None:
        return None

    limit = min(c.max_length for c in criteria if type(c) is MaxLengthCriteria)
    watchers = StoppingCriteriaList(c for c in criteria if type(c) in HOST_CRITERIA)
    # A step that starts before the host's verdict cannot be taken back, which matters only if the cache is kept.
    run_ahead = not (watchers and cache_is_kept)
    pad = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    ids, length = prompt.to("cpu", torch.long), prompt.shape[1]
    live = torch.ones(len(ids), dtype=torch.bool, device="cpu")

    with Run(model, decoder, cache, sampling) as run:
        run.start(logits)
        while True:
            if run_ahead and length + 1 < limit:
                run.launch()
            tokens = run.collect().where(live, pad)
            if length == ids.shape[1]:
                ids = F.pad(ids, (0, min(limit - length, max(length, 1024))))
            ids[:, length] = tokens
            length += 1
            live = live & ~torch.isin(tokens, sampling.eos)
            if watchers and (stopped := live & watchers(ids[:, :length], None)).any():
                live = live & ~stopped
                run.stop(stopped)
            if streamer is not None:
                streamer.put(tokens)
            if length >= limit or not live.any():
                return ids[:, :length].contiguous().to(prompt.device)
            run.shrink(live)
            if not run_ahead:
                run.launch()


class Stage:
    """The graph for one batch size: the fused step, the head, and the choice of each row's next token."""

    def __init__(self, step: "Step", head: torch.nn.Module, vocab_size: int) -> None:
        from .rwkv7_triton_sampling import Sampler

        sampler = Sampler(step.ids, step.slots, vocab_size)

        def advance() -> None:
            step.run()
            with torch.autocast("cuda", enabled=False):
                sampler.choose(head(step.output[:, 0]))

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
            return Stage(self.decoder.new_step(model.base_model, rows, 1), model.head, model.config.vocab_size)

        stage = self.enter_context(self.decoder.steps.borrow((rows, id(model.head), Snapshot(model.head).marks), build))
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
