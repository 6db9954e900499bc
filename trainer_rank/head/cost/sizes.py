"""The sizes, in bytes, of the elements that the head allocates."""

import torch

# Logprobs, entropies and their gradients are float32, whatever the model's type is.
FLOAT_BYTES = torch.float32.itemsize
INT_BYTES = torch.int64.itemsize
TOKEN_BYTES = INT_BYTES
TOP_ENTRY_BYTES = FLOAT_BYTES + TOKEN_BYTES
STATISTIC_BYTES = {
    "is_top1": torch.bool.itemsize,
    "mean_logits": FLOAT_BYTES,
    "log_sum_sq_probs": FLOAT_BYTES,
}


def index_bytes(device: torch.device) -> int:
    """An index that is made in NumPy. A tensor on the CPU borrows it, and a GPU needs a copy."""
    return 0 if device.type == "cpu" else INT_BYTES
