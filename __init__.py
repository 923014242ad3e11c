"""RWKV-7 for Hugging Face transformers."""
