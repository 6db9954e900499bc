"""The searches of a model's modules find what PyTorch's own do."""

from torch import nn

from tests.architectures import build
from tests.reference import with_lora
from trainer_rank.utils.modules import parts_of


def test_shared_missing_and_tied_parts_are_listed_as_pytorch_lists_them():
    model = with_lora(build("llama", tie_word_embeddings=True))
    first, second = model.get_decoder().layers[:2]
    first.early, second.again = second.mlp, first.self_attn
    first.register_module("missing", None)
    first.no_bias = nn.Linear(2, 2, bias=False)
    modules, parameters = parts_of(model)
    assert modules == list(model.modules())
    assert [(name, id(weight)) for name, weight in parameters.items()] == [
        (name, id(weight)) for name, weight in model.named_parameters()
    ]
