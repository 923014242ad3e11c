"""Reading RWKV-7 checkpoints in every published layout, and writing them as model folders or `.pth` files."""
