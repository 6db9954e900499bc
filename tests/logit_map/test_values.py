"""`map_logits` against `fn` of the plain model's logits."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.architectures import VOCAB, build
from tests.reference import assert_same_gradients, take_gradients, tokens, with_lora
from trainer_rank import ForwardInput, TrainerRank
from trainer_rank.integrations.padded import from_padded, to_padded

ROWS, WIDTH = 41, 32
IDS = tokens(ROWS, 0)
SMALL_TILES = "400kB"  # of which a tile takes an eighth: a few rows


def sample(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def kl(logits, teacher_logits):
    taught = teacher_logits.float().log_softmax(-1)
    return (taught.exp() * (taught - logits.float().log_softmax(-1))).sum(-1)


def log_sum(logits):
    return logits.float().logsumexp(-1)


def signed_sum(values):
    return (values * sample(*values.shape, seed=9)).sum()


def hidden_states(rank, **options):
    """Leaves `rank` with a budget that makes several tiles."""
    rank.memory_budget = None
    hidden = rank.forward(ForwardInput(input_tokens=IDS, hidden_states=True), **options)
    rank.memory_budget = SMALL_TILES
    return hidden.hidden_states


def hooked():
    model = build("llama")
    model.lm_head.register_forward_hook(lambda _module, _args, logits: logits.sin())
    return model


def with_trained_scale():
    model = build("cohere")
    del model.logit_scale
    model.logit_scale = nn.Parameter(torch.tensor(0.7))
    return model


def lora_head(**options):
    return with_lora(build("llama"), target_modules=["q_proj", "lm_head"], **options)


MODELS = {
    "tied": lambda: build("qwen2"),
    "bias": lambda: build("phi"),
    "softcap": lambda: build("gemma2"),
    "frozen head": lambda: with_lora(build("llama")),
    "LoRA head": lora_head,
    "DoRA head": lambda: lora_head(use_dora=True),
    "saved head": lambda: with_lora(build("llama"), modules_to_save=["lm_head"]),
    "hooked": hooked,
    "trained scale": with_trained_scale,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_values_and_all_gradients_are_the_plain_models(make):
    model, sizes = make(), []
    teacher, base = sample(ROWS, VOCAB).requires_grad_(), torch.tensor(0.3, requires_grad=True)

    def train(apply):
        temperature = base.exp()  # a closed-over tensor with a graph of its own

        def fn(logits, teacher_logits):
            sizes.append(len(logits))
            return torch.stack([kl(logits / temperature, teacher_logits), logits[:, 5]], -1)

        signed_sum(values := apply(fn)).backward()
        gradients = take_gradients(model) | {"teacher": teacher.grad, "base": base.grad}
        teacher.grad = base.grad = None
        return values, gradients

    rank = TrainerRank(model)
    found = train(lambda fn: rank.map_logits(fn, hidden_states(rank), teacher))
    assert 1 < min(sizes) <= max(sizes) < ROWS / 3
    expected = train(lambda fn: fn(model(IDS[None]).logits[0], teacher))
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=0)
    assert_same_gradients(found[1], expected[1])


@pytest.mark.parametrize("how", ["its head in fn", "nested", "nested around the loss"])
def test_a_teacher_is_given_as_hidden_states(how):
    student, teacher = build("llama"), build("opt" if how == "its head in fn" else "gemma2", seed=1)
    kl(student(IDS[None]).logits, teacher(IDS[None]).logits).sum().backward()
    expected = take_gradients(student), take_gradients(teacher)
    rank, teacher_rank = TrainerRank(student), TrainerRank(teacher)
    fn = {
        "its head in fn": lambda logits, h: kl(logits, teacher.lm_head(h)),
        "nested": lambda logits, h: kl(logits, teacher_rank.map_logits(lambda x: x, h)),
        "nested around the loss": lambda logits, h: teacher_rank.map_logits(
            lambda taught, own: kl(own, taught), h, logits
        ),
    }[how]
    rank.map_logits(fn, hidden_states(rank), hidden_states(teacher_rank)).sum().backward()
    assert_same_gradients(take_gradients(student), expected[0])
    assert_same_gradients(take_gradients(teacher), expected[1])


def test_padded_hidden_states_keep_their_shape_in_a_loop():
    model, ids = build("llama"), tokens(3 * 14, 1).view(3, 14)
    mask = torch.arange(14) < torch.tensor([[14], [5], [9]])

    def fn(logits, labels, weights):
        return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * weights

    fn(model(ids, mask).logits[:, :-1], ids[:, 1:], mask[:, 1:]).sum().backward()
    expected, rank = take_gradients(model), TrainerRank(model, memory_budget="1MB")
    for batch in rank.forward_micro_batches(from_padded(ids, mask, hidden_states=True)):
        labels, real = batch.select(ids), batch.select(mask)
        hidden = to_padded(batch.outputs, real).hidden_states
        values = rank.map_logits(fn, hidden[:, :-1], labels[:, 1:], real[:, 1:])
        assert values.shape == (len(labels), 13)
        values.sum().backward()
    assert_same_gradients(take_gradients(model), expected)


@pytest.fixture(scope="module")
def plain():
    model = build("llama")
    return model, TrainerRank(model, memory_budget=SMALL_TILES)


@pytest.fixture
def rank(plain):
    plain[0].zero_grad()
    return plain[1]


@pytest.fixture
def head(plain):
    return plain[0].lm_head


@pytest.mark.parametrize("rows", [(0,), (1,), (4,), (2, 0)])
def test_few_rows_or_none(rank, head, rows):
    hidden = sample(*rows, WIDTH).requires_grad_()
    found, expected = rank.map_logits(log_sum, hidden), log_sum(head(hidden))
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(v.sum(), [hidden, head.weight]) for v in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_integers_and_modes_without_gradients(rank, head, mode):
    with mode():
        hidden = sample(ROWS, WIDTH)
        assert rank.map_logits(lambda x: x.argmax(-1), hidden).equal(head(hidden).argmax(-1))
        assert rank.map_logits(log_sum, hidden).requires_grad == (mode is nullcontext)


def test_fn_may_write_to_its_arguments(rank, head):
    hidden, teacher = sample(ROWS, WIDTH).requires_grad_(), sample(ROWS, VOCAB)
    found = rank.map_logits(lambda x, t: kl(x.div_(2), t.div_(2)), hidden, teacher)
    expected = kl(head(hidden) / 2, teacher / 2)
    gradients = (torch.autograd.grad(v.sum(), hidden) for v in (found, expected))
    torch.testing.assert_close(*gradients)


def test_each_backward_of_a_retained_graph_starts_from_zero(rank, head):
    hidden = sample(ROWS, WIDTH).requires_grad_()
    loss = rank.map_logits(log_sum, hidden).sum()
    torch.autograd.grad(loss, hidden, retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()
    [expected] = torch.autograd.grad(log_sum(head(hidden)).sum(), head.weight)
    torch.testing.assert_close(head.weight.grad, 2 * expected)


def test_random_numbers_are_drawn_once_and_repeated_in_backward(rank, head):
    hidden, noise = sample(ROWS, WIDTH).requires_grad_(), torch.tensor(1.0, requires_grad=True)
    torch.manual_seed(0)
    values = rank.map_logits(lambda x: log_sum(x) * torch.rand(len(x)) * noise, hidden)
    assert head.weight.grad is None and noise.grad is None
    values.sum().backward()
    following = torch.rand(1)
    torch.manual_seed(0)
    expected = log_sum(head(hidden)) * torch.rand(ROWS)
    assert following == torch.rand(1)
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(hidden.grad, *torch.autograd.grad(expected.sum(), hidden))


def test_backward_has_the_forwards_adapter_dropout_and_autocast():
    model = with_lora(lora_head(lora_dropout=0.5), "other", 1, target_modules=["lm_head"]).train()
    rank, gradients = TrainerRank(model, memory_budget=SMALL_TILES), []
    for changes in (False, True):
        hidden = sample(ROWS, WIDTH).requires_grad_()
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            loss = rank.map_logits(lambda x: log_sum(x @ sample(VOCAB, 8)), hidden).sum()
            if not changes:
                loss.backward()
        if changes:
            model.eval().set_adapter("other")
            loss.backward()
        gradients.append(hidden.grad)
    assert torch.equal(*gradients)


def test_accelerates_autocast_applies_to_the_head_and_not_to_fn():
    model, hidden = build("llama"), sample(ROWS, WIDTH)
    model._original_forward = model.forward  # as accelerate's `prepare` does
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)

    def fn(logits):
        assert logits.dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")
        return log_sum(logits)

    with torch.autocast("cpu", torch.bfloat16):
        expected = log_sum(model.lm_head(hidden))
    found = TrainerRank(model, memory_budget=SMALL_TILES).map_logits(fn, hidden)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    found.sum().backward()


def test_the_transform_is_that_of_the_call():
    model = build("gemma2")
    rank = TrainerRank(model)
    hidden = hidden_states(rank)
    model.config.final_logit_softcapping = 0.5
    expected = log_sum(model(IDS[None]).logits[0])
    torch.testing.assert_close(rank.map_logits(log_sum, hidden), expected)


def test_an_adapter_on_the_head_is_never_guessed():
    model = lora_head()
    rank = TrainerRank(model)
    policy, base = hidden_states(rank), hidden_states(rank, adapter=None, no_grad=True)
    with pytest.raises(ValueError, match="computed with the base model"):
        rank.map_logits(log_sum, base)

    def fn(logits, base):
        return kl(logits, rank.map_logits(lambda x: x, base, adapter=None))

    rank.map_logits(fn, policy, base, adapter="default").sum().backward()
    found = take_gradients(model)
    with torch.no_grad(), model.disable_adapter():
        reference = model(IDS[None]).logits
    kl(model(IDS[None]).logits, reference).sum().backward()
    assert_same_gradients(found, take_gradients(model))


def test_an_adapter_elsewhere_does_not_matter():
    model = with_lora(build("llama"))
    rank = TrainerRank(model)
    found = rank.map_logits(log_sum, hidden_states(rank, adapter=None, no_grad=True))
    with model.disable_adapter():
        torch.testing.assert_close(found, log_sum(model(IDS[None]).logits[0]))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("make", [MODELS["bias"], hooked], ids=["plain", "hooked"])
def test_sixteen_bit_gradients_are_summed_in_float32(make, autocast):
    model = make() if autocast else make().bfloat16()
    rank, head = TrainerRank(model, memory_budget="200kB"), model.lm_head
    hidden = (1 + sample(600, WIDTH)).to(head.weight.dtype).requires_grad_()
    wide = copy.deepcopy(head).double()
    exact = torch.autograd.grad(log_sum(wide(hidden.double())).sum(), [hidden, *wide.parameters()])
    with torch.autocast("cpu", torch.bfloat16, autocast):
        results = rank.map_logits(log_sum, hidden), log_sum(head(hidden))
    torch.testing.assert_close(*results, atol=0.02, rtol=0)
    ours, plain = (torch.autograd.grad(v.sum(), [hidden, *head.parameters()]) for v in results)
    for found, whole, expected in zip(ours, plain, exact, strict=True):
        assert (found - expected).norm() <= 1.5 * (whole - expected).norm()


@pytest.mark.parametrize("what", ["weight", "hidden states", "variable"])
def test_a_change_before_backward_is_an_error(what):
    model, hidden, power = build("llama"), sample(ROWS, WIDTH), 2
    rank, mask = TrainerRank(model, memory_budget=SMALL_TILES), torch.arange(ROWS) % 30 > 15
    loss = rank.map_logits(lambda x, m: log_sum(x) ** power * m, hidden, mask).sum()
    if what == "variable":
        power = 3
    else:
        (model.lm_head.weight if what == "weight" else hidden).data.mul_(1.1)
    with pytest.raises(RuntimeError, match="got another result"):
        loss.backward()


BAD_FUNCTIONS = {
    "scalar": (lambda x: x.sum(), "a value for each row"),
    "shifted": (lambda x: log_sum(x)[1:], "a value for each row"),
    "over rows": (lambda x: x.sum(0), "a value for each row"),
    "broadcast": (lambda x: log_sum(x) * x[:, :1], "the same shape and type"),
    "tuple": (lambda x: x.max(-1), "one tensor; found max"),
    "centred": (lambda x: log_sum(x) - log_sum(x).mean(), "treat rows apart"),
    "running sum": (lambda x: x[:, 0].cumsum(0), "treat rows apart"),
    "divided by the rows": (lambda x: log_sum(x) / len(x), "treat rows apart"),
    "Python's random": (lambda x: log_sum(x) * random.choice([-1, 1]) * random.random(), "random"),
    "spoils its own graph": (lambda x: x.exp().add_(1).sum(-1), "in-place operation"),
}


@pytest.mark.parametrize(("fn", "message"), BAD_FUNCTIONS.values(), ids=BAD_FUNCTIONS)
def test_a_bad_function_gets_a_clear_error(rank, head, fn, message):
    random.seed(0)
    hidden = sample(ROWS, WIDTH)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        rank.map_logits(fn, hidden)
    torch.testing.assert_close(rank.map_logits(log_sum, hidden), log_sum(head(hidden)))


def test_a_student_that_equals_its_teacher_is_not_taken_for_coupling(rank, head):
    hidden = sample(ROWS, WIDTH)
    assert rank.map_logits(kl, hidden, head(hidden).detach()).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((sample(5, WIDTH), log_sum), "fn must be callable"),
        ((log_sum, None), "hidden_states=True; found NoneType"),
        ((log_sum, sample(WIDTH)), r"\[rows, H\]"),
        ((log_sum, sample(5, VOCAB)), "must have width 32"),
        ((log_sum, sample(5, WIDTH).to("meta")), "must be on cpu"),
        ((kl, sample(5, WIDTH), 2.0), r"per_row\[0\] must be a tensor"),
        ((kl, sample(2, 5, WIDTH), sample(10, VOCAB)), r"begin with \[2, 5\]; found \[10, 257\]"),
    ],
)
def test_bad_arguments_get_a_clear_error(rank, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rank.map_logits(*arguments)
