"""Reading RWKV-7 checkpoints in every published layout, and writing them as model folders or `.pth` files.

A source passes through `sources` (find or download it), `files` (map its tensors), `layouts` (rename them) and
`weights` (check them against the model). `reading` runs those steps and `writing` stores the result.
"""

from .errors import CheckpointError
from .reading import load
from .writing import convert, save_state

__all__ = ["CheckpointError", "convert", "load", "save_state"]
