"""CUDA graphs that are safe to capture and replay from any thread and stream, and a bounded shelf to keep them on."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

GRAPH_LOCK = threading.RLock()
_latest_stream: dict[torch.device, torch.cuda.Stream] = {}


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # Streams come from small shared pools. Programs rarely draw on the high-priority one.
    return torch.cuda.Stream(device, priority=-1)


def take_turn(stream: torch.cuda.Stream) -> None:
    """Orders `stream` after the device's last user of graphs, because they all share one cuBLAS workspace."""
    latest = _latest_stream.get(stream.device, stream)
    if latest != stream:
        stream.wait_stream(latest)
    _latest_stream[stream.device] = stream


class Graph:
    """Calling it replays it on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.graph, self.device = torch.cuda.CUDAGraph(), device

    def __call__(self) -> None:
        with GRAPH_LOCK:
            take_turn(torch.cuda.current_stream(self.device))
            self.graph.replay()


def capture(work: Callable[[], object], device: torch.device, sharing: Any = None) -> Callable[[], object]:
    """Returns a function that repeats `work`. It runs `work` once now, to compile it, so that run must be harmless.

    A graph that is `sharing` an earlier one's memory may overwrite that one's results, and the reverse.
    """
    if device.type != "cuda":  # Triton's interpreter
        return work
    replay, stream = Graph(device), _capture_stream(device)
    with GRAPH_LOCK, torch.cuda.device(device):
        take_turn(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            take_turn(stream)
            work()
            collecting = gc.isenabled()
            gc.disable()  # Freeing an old graph would abort this capture.
            replay.graph.capture_begin(sharing and sharing.graph.pool(), capture_error_mode="thread_local")
            try:
                work()
            finally:
                if collecting:
                    gc.enable()
                replay.graph.capture_end()
        take_turn(torch.cuda.current_stream())
    return replay


class Shelf:
    """Lends each object to one caller at a time, so that calls may overlap or nest. Keeps those used last."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.idle: list[tuple[tuple, Any, Any]] = []  # key, object, the stream it was last used on

    @contextmanager
    def borrow(self, key: tuple, build: Callable[[], Any]) -> Iterator[Any]:
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        with GRAPH_LOCK:
            index = next((i for i, entry in enumerate(self.idle) if entry[0] == key), None)
            if index is None:
                with torch.inference_mode(False), torch.no_grad():  # Its buffers must outlive this mode.
                    item = build()
            else:
                _, item, last_used_on = self.idle.pop(index)
                if stream is not None and last_used_on != stream:
                    stream.wait_stream(last_used_on)
        yield item
        with GRAPH_LOCK:
            self.idle.append((key, item, stream))
            del self.idle[: -self.capacity]
