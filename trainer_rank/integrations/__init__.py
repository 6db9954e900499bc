"""Integrations with other libraries. Each can be imported without the library that it is for.

`padded.py` converts padded tensors, and `cupy.py` shares PyTorch's allocator with CuPy. The rest
puts transformers' `Trainer` (`mixin.py`) and TRL's trainers (`trl/`) inside a memory budget. To
read those, begin with `core.py`. "Stock" means the library's own trainer, without ours.
"""

from trainer_rank.integrations.mixin import TrainerRankMixin
from trainer_rank.integrations.padded import from_padded, to_padded

__all__ = ["TrainerRankMixin", "from_padded", "to_padded"]
