"""The recurrent state of a batch: constant in size, FP32 throughout, and free to copy, regroup, save and roll back."""

import os
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import Cache, PreTrainedConfig

from .fingerprint_rwkv7 import blank, extend
from .inputs_rwkv7 import Tokens

FORMAT, FORMAT_VERSION = "rwkv7-cache", "1"
ROLLBACK_WINDOW = 64  # While recording, the state is copied about this often, which bounds what a rollback replays.
_TRAITS = attrgetter("device", "dtype", "requires_grad")


class LayerState(NamedTuple):
    att_shift: Tensor  # [batch, width]
    wkv: Tensor  # [batch, head, value, key]
    ffn_shift: Tensor  # [batch, width]


class Rwkv7Cache(Cache):
    """What the model remembers. A forward pass or `generate()` advances it in place; `copy()` keeps a version.

    Attributes:
        states: One `LayerState` a layer, or none while the cache is empty.
        hidden: The model's output for each row's latest token, so that generation can start with no new token.
    """

    is_compileable = False
    is_croppable = True

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def reset(self) -> None:
        self.states: list[LayerState] = []
        self.hidden = torch.empty(0, 0, device="cpu")
        self.fingerprint = blank(0)
        self.length = torch.zeros((), dtype=torch.int64, device="cpu")
        self.tape: Tape | None = None

    @classmethod
    def adopt(cls, cache: Any) -> "Rwkv7Cache":
        """Accepts a cache from any copy of this module. Another kind, if empty, becomes ours in place."""
        if type(cache).__name__ == cls.__name__:
            return cache
        if not isinstance(cache, Cache) or cache.get_seq_length() > 0:
            raise TypeError(f"RWKV-7 needs an Rwkv7Cache or an empty cache, not this {type(cache).__name__}")
        cache.__class__ = cls
        cls.__init__(cache)
        return cache

    def check(self, config: PreTrainedConfig, batch: int) -> None:
        """Raises unless this cache can continue `batch` rows of a model with this config."""
        if not self.states:
            return
        ours = len(self.states), *self.states[0].wkv.shape[1:3]
        theirs = config.num_hidden_layers, config.num_heads, config.head_dim
        if ours != theirs:
            raise ValueError(f"The cache is another model's: its layers, heads and head size are {ours}, not {theirs}")
        if self.batch_size != batch:
            raise ValueError(
                f"The cache holds {self.batch_size} rows and the input {batch}: index or expand() the cache"
            )

    def make_writable(self, device: torch.device) -> None:
        """Readies the tensors for a step on `device` that updates them in place."""
        tensors = self.tensors()
        if set(map(_TRAITS, tensors)) == {(device, torch.float32, False)} and all(map(Tensor.is_contiguous, tensors)):
            return
        if any(x.device != device for x in tensors):
            raise ValueError(f"The cache is not on the model's device: pass cache.to({str(device)!r})")
        self._become(self._map(lambda x: x.detach().float().clone(memory_format=torch.contiguous_format)))

    def advance(self, tokens: Tokens) -> None:
        """Notes that the states have now read `tokens`."""
        before = self.fingerprint if len(self.fingerprint) else blank(tokens.batch)
        self.fingerprint = extend(before, tokens.ids, tokens.real)
        self.length = self.length + tokens.width
        if self.tape is not None:
            self.tape.pieces.append(tokens)

    def __repr__(self) -> str:
        return f"Rwkv7Cache(layers={len(self)}, batch_size={self.batch_size}, length={self.get_seq_length()})"

    def __len__(self) -> int:
        return len(self.states)

    @property
    def batch_size(self) -> int:
        return len(self.hidden)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The columns read so far, padding included."""
        return int(self.length)

    def tensors(self) -> list[Tensor]:
        """Each layer's three states in turn, then `hidden`."""
        return [tensor for state in self.states for tensor in state] + [self.hidden]

    def _assign(self, tensors: Sequence[Tensor], fingerprint: Tensor, length: Tensor) -> "Rwkv7Cache":
        *flat, self.hidden = tensors
        self.states = [LayerState(*flat[i : i + 3]) for i in range(0, len(flat), 3)]
        self.fingerprint, self.length = fingerprint, length
        return self

    def _become(self, other: "Rwkv7Cache") -> None:
        self._assign(other.tensors(), other.fingerprint, other.length)

    # New caches. None of them shares memory with its source.

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Rwkv7Cache":
        return type(self)()._assign([function(x) for x in self.tensors()], self.fingerprint, self.length)

    def copy(self) -> "Rwkv7Cache":
        # One launch for all layers, where cloning would take three a layer.
        return type(self)()._assign(torch._foreach_mul(self.tensors(), 1.0), self.fingerprint, self.length)

    def __copy__(self) -> "Rwkv7Cache":
        return self.copy()

    def __deepcopy__(self, memo: dict) -> "Rwkv7Cache":
        return self.copy()

    def detach(self) -> "Rwkv7Cache":
        """A copy that gradients do not flow through."""
        return self._map(lambda x: x.detach().clone())

    def to(self, device: torch.device | str) -> "Rwkv7Cache":
        """A copy on `device`. The dtype cannot change."""
        return self._map(lambda x: x.to(torch.device(device), copy=True))

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "Rwkv7Cache":
        """A copy of some rows."""
        index = torch.arange(self.batch_size, device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows].view(-1)
        on = {device: index.to(device) for device in {x.device for x in self.tensors()}}
        selected = self._map(lambda x: x.index_select(0, on[x.device]))
        selected.fingerprint = self.fingerprint[index]
        return selected

    def expand(self, repeats: int) -> "Rwkv7Cache":
        """A copy with each row `repeats` times running."""
        return self[torch.arange(self.batch_size, device="cpu").repeat_interleave(repeats)]

    @classmethod
    def stack(cls, caches: Sequence["Rwkv7Cache"]) -> "Rwkv7Cache":
        """One batch from the rows of several caches, which may have read different amounts."""
        shapes = {tuple(x.shape[1:] for x in cache.tensors()) for cache in caches}
        if len(shapes) != 1:
            raise ValueError("To be stacked, caches must come from the same model and each have read a token")
        return cls()._assign(
            [torch.cat(parts) for parts in zip(*(cache.tensors() for cache in caches), strict=True)],
            torch.cat([cache.fingerprint for cache in caches]),
            torch.stack([cache.length for cache in caches]).max(),
        )

    # Files

    @staticmethod
    def _names(layers: int) -> list[str]:
        states = [f"blocks.{layer}.{name}" for layer in range(layers) for name in LayerState._fields]
        return [*states, "hidden", "fingerprint", "length"]

    def save(self, path: str | os.PathLike) -> None:
        tensors = zip(self._names(len(self)), [*self.tensors(), self.fingerprint, self.length], strict=True)
        metadata = {"format": FORMAT, "version": FORMAT_VERSION, "layers": str(len(self))}
        save_file({name: x.detach().contiguous() for name, x in tensors}, path, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike, device: torch.device | str = "cpu") -> "Rwkv7Cache":
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ValueError(f"{path} is not a saved Rwkv7Cache")
                if metadata["version"] != FORMAT_VERSION:
                    raise ValueError(f"{path} has cache format {metadata['version']}, which needs a newer rwkv7")
                names = cls._names(int(metadata["layers"]))
                *tensors, fingerprint, length = (file.get_tensor(name).clone() for name in names)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or not a saved Rwkv7Cache: {error}") from error
        return cls()._assign([x.to(device) for x in tensors], fingerprint, length)

    # What transformers' decoding methods call

    def batch_select_indices(self, indices: Tensor) -> None:
        self._become(self[indices])
        self.tape = None

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._become(self.expand(repeats))
        self.tape = None

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From here on, `crop` can undo tokens."""
        if self.tape is None:
            self.tape = Tape()

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """Forgets the last `-tokens_to_remove` tokens, exactly."""
        count = -int(tokens_to_remove)
        recorded = 0 if self.tape is None else sum(piece.width for piece in self.tape.pieces)
        if not 0 <= count <= recorded:
            raise ValueError(
                f"crop takes minus the number of tokens to drop, and can drop only the {recorded} read since "
                f"activate_past_recording(); got {-count}"
            )
        if self.tape is not None:
            self.tape.rewind(self, count)


class Tape:
    """Exact rollback: the inputs since recording began, and up to three copies of the state to replay them from."""

    def __init__(self) -> None:
        self.pieces: list[Tokens] = []
        self.marks: list[tuple[int, Rwkv7Cache]] = []  # The state before the piece of that index.
        self.settled = True
        self.replay: Callable[[Tokens, Rwkv7Cache], Any]

    def mark(self, cache: Rwkv7Cache, replay: Callable[[Tokens, Rwkv7Cache], Any]) -> None:
        """Called before each piece is read. Keeps the first copy and the latest two."""
        self.replay = replay
        if self.settled or sum(piece.width for piece in self.pieces[self.marks[-1][0] :]) >= ROLLBACK_WINDOW:
            self.marks.append((len(self.pieces), cache.copy()))
            del self.marks[1:-2]
        self.settled = False

    def rewind(self, cache: Rwkv7Cache, count: int) -> None:
        if count:
            kept: list[Tokens] = []
            while count > 0:
                piece = self.pieces.pop()
                count -= piece.width
            if count < 0:
                kept = [piece.columns(0, -count)]
            self.marks = [mark for mark in self.marks if mark[0] <= len(self.pieces)]
            index, state = self.marks.pop()
            self.pieces, kept = self.pieces[:index], self.pieces[index:] + kept
            cache._become(state)
            self.settled = True
            with torch.no_grad():
                for piece in kept:
                    self.replay(piece, cache)
        self.settled = True


def _flatten(cache: Rwkv7Cache) -> tuple[list[Tensor], None]:
    return [*cache.tensors(), cache.fingerprint, cache.length], None


def _unflatten(leaves: Iterable[Tensor], context: None) -> Rwkv7Cache:
    *tensors, fingerprint, length = leaves
    return Rwkv7Cache()._assign(tensors, fingerprint, length)


# This lets torch.export take and return a cache.
pytree.register_pytree_node(
    Rwkv7Cache,
    _flatten,
    _unflatten,
    serialized_type_name=f"{__name__}.Rwkv7Cache",
    flatten_with_keys_fn=lambda cache: ([(pytree.SequenceKey(i), x) for i, x in enumerate(_flatten(cache)[0])], None),
)
