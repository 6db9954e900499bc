"""The reference for everything: each sequence alone through the unmodified model, full logits."""

import dataclasses
import traceback
import warnings
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F

from tests.architectures import VOCAB
from trainer_rank import ForwardInput, ForwardOutput, TopK, Unset
from trainer_rank.outputs import floating_tensors


def allocate(nbytes, device="cpu"):
    return torch.empty(int(nbytes), dtype=torch.uint8, device=device)


def tokens(length, seed, vocabulary=VOCAB):
    return torch.randint(3, vocabulary, (length,), generator=torch.Generator().manual_seed(seed))


def request(length, seed, **fields):
    targets = tokens(length, seed + 10_000)
    return ForwardInput(input_tokens=tokens(length, seed), **{"target_tokens": targets, **fields})


def group(prompt_length, completion_lengths, seed, **fields):
    prompt = tokens(prompt_length, seed)
    return [
        ForwardInput.from_completion(prompt, tokens(length, 100 * seed + i + 1), **fields)
        for i, length in enumerate(completion_lengths)
    ]


def with_lora(model, name="default", seed=0, **options):
    """LoRA whose B matrices are not zero, so that every adapter weight matters."""
    from peft import LoraConfig, PeftModel, get_peft_model

    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        if isinstance(model, PeftModel):
            model.add_adapter(name, config)
        else:
            model = get_peft_model(model, config, name).eval()
        for key, parameter in model.named_parameters():
            if f"lora_B.{name}." in key:
                torch.nn.init.normal_(parameter, std=0.1)
    return model


def unchunkable(model):
    """Makes `model` fail the self-check for chunks, so that it runs each request whole."""

    warnings.filterwarnings("ignore", ".*cannot begin in the middle")  # until the test ends

    def from_the_start(_module, _args, keywords):
        if (positions := keywords.get("position_ids")) is not None and positions[0, 0] != 0:
            raise ValueError("This model cannot begin in the middle of a sequence.")

    model.get_decoder().register_forward_pre_hook(from_the_start, with_kwargs=True)
    return model


def in_children(hook):
    """`hook`, but only in the forwards that the user asked for, and not in those that measure."""

    def filtered(*arguments):
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        return hook(*arguments) if "_child_forward" in callers else None

    return filtered


def flatten(nested):
    if isinstance(nested, ForwardInput | ForwardOutput):
        return [nested]
    return [leaf for part in nested for leaf in flatten(part)]


def from_logits(logits, *, target_tokens=None, top_k=None, entropy=False, temperature=1.0):
    # In float32, log_softmax over a real vocabulary is itself off by 1e-4 in some gradients.
    logprobs = (logits.double() / temperature).log_softmax(-1)
    fields, scored = {}, logits.new_ones(len(logits), dtype=torch.bool)
    if target_tokens is not None:
        targets = torch.as_tensor(target_tokens, device=logits.device)
        columns = targets if targets.ndim == 2 else targets[:, None]
        picked = torch.where(columns != -100, logprobs.gather(1, columns.clamp(min=0)), 0)
        fields["target_logprobs"] = picked.view(targets.shape)
        scored = (columns != -100).any(1)
    if top_k:
        fields["top_k"] = TopK(*logprobs.topk(top_k))
    if entropy:
        fields["entropy"] = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1) * scored
    return fields


@contextmanager
def _adapter(model, name):
    """PEFT's own way, and then `requires_grad` as it was."""
    flags = [(p, p.requires_grad) for p in model.parameters()]
    active = model.active_adapter

    def restore():
        for parameter, flag in flags:
            parameter.requires_grad_(flag)

    if name is not None:
        model.set_adapter(name)
    with model.disable_adapter() if name is None else nullcontext():
        restore()
        yield
    model.set_adapter(active)
    restore()


def head_of(model):
    return model.get_output_embeddings() or getattr(model, "score", None) or model.classifier


def plain_media(media, ids):
    """A request's media as the keywords of its own forward."""
    keywords = {name: value.to(ids.device) for name, value in (media or {}).items()}
    keywords.pop("input_ids", None)
    for name in keywords.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        missing = len(ids) - keywords[name].shape[1]
        keywords[name] = F.pad(keywords[name], (0, missing), value=int(name == "attention_mask"))
    return keywords


def plain_output(model, asked):
    hidden, scores, from_backbone = [], [], []
    backbone = getattr(model, "get_base_model", lambda: model)().base_model
    options = {"output_router_logits": True} if asked.router_logits else {}
    with (
        nullcontext() if asked.adapter is Unset else _adapter(model, asked.adapter),
        torch.no_grad() if asked.no_grad else nullcontext(),
        head_of(model).register_forward_pre_hook(lambda _, x: hidden.append(x[0])),
        # A classification model returns no router logits, and may keep one position's scores.
        head_of(model).register_forward_hook(lambda _, x, y: scores.append(y)),
        backbone.register_forward_hook(lambda _, x, y: from_backbone.append(y)),
    ):
        ids = torch.as_tensor(asked.input_tokens, device=next(model.parameters()).device)
        result = model(ids[None], use_cache=False, **options, **plain_media(asked.media, ids))
    logits = scores[0][0] if model.get_output_embeddings() is None else result.logits[0]
    fields = from_logits(
        logits,
        target_tokens=asked.target_tokens,
        top_k=asked.top_k,
        entropy=asked.entropy,
        temperature=asked.temperature,
    )
    rows = slice(None) if asked.output_mask is None else torch.as_tensor(asked.output_mask)
    if asked.top_k:
        fields["top_k"] = TopK(*(part[rows] for part in fields["top_k"]))
    if asked.logits:
        fields["logits"] = logits[rows]
    if asked.hidden_states:
        fields["hidden_states"] = hidden[0][0][rows]
    if asked.scores:
        fields["scores"] = logits[rows]
    if asked.router_logits:
        layers = (from_backbone[0] if from_backbone else result).router_logits
        fields["router_logits"] = torch.stack([x.view(len(ids), -1) for x in layers], 1)[rows]
    return ForwardOutput(**fields)


def weighted_sum(output):
    """Every floating output, under fixed signed weights."""
    total = 0
    for tensor in floating_tensors(output):
        weights = torch.arange(tensor.numel()).view(tensor.shape).mul(1.7).sin()
        total = total + (tensor * weights.to(tensor.device)).sum()
    return total


def coupled_loss(item_outputs):
    """Couples an item's requests, as DPO or a listwise loss does."""
    scores = [weighted_sum(output) for output in flatten(item_outputs)]
    return (torch.stack(scores) / 10).logsumexp(0) if scores else 0


def take_gradients(model):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def assert_same_outputs(found, expected, tolerance=1e-4):
    for name in (field.name for field in dataclasses.fields(ForwardOutput)):
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), atol=tolerance, rtol=0, check_dtype=False
        )


def assert_same_gradients(found, expected, tolerance=1e-4):
    """Relative for each parameter, except where its true gradient is zero up to rounding."""
    assert expected
    assert found.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        scale = max(gradient.norm(), 1e-3 * largest)
        assert (found[name] - gradient).norm() <= tolerance * scale, name


def assert_matches_plain_model(model, rank, items, tolerance=1e-4, plain=plain_output, twin=None):
    """Trains both ways, compares all outputs and gradients, and returns each batch's stats."""
    return assert_matches(
        model, rank, items, *plain_results(twin or model, items, plain), tolerance
    )


def plain_results(model, items, plain=plain_output):
    """Each item's outputs, and the gradients of all the items."""
    expected = []
    for item in items:
        expected.append([plain(model, asked) for asked in flatten(item)])
        if expected[-1]:
            coupled_loss(expected[-1]).backward()
    return expected, take_gradients(model)


def assert_matches(model, rank, items, expected, gradients, tolerance=1e-4):
    stats, indices = [], []
    for batch in rank.forward_micro_batches(items):
        sum(map(coupled_loss, batch.outputs)).backward()
        for found, wanted in zip(batch.outputs, batch.select(expected), strict=True):
            for pair in zip(flatten(found), wanted, strict=True):
                assert_same_outputs(*pair, tolerance)
        stats.append(batch.stats)
        indices += batch.indices
    assert sorted(indices) == list(range(len(items)))
    assert_same_gradients(take_gradients(model), gradients, tolerance)
    return stats


def warmed(rank, **fields):
    """`rank`, once it has measured a light loss, so that a call's first micro-batch is full."""
    train(rank, [request(9, 0, **fields)])
    return rank


def train(rank, items, body=None, **options):
    """One call with a light loss. `body(batch)` runs before each backward."""
    stats = []
    for batch in rank.forward_micro_batches(items, **options):
        if body is not None:
            body(batch)
        loss = sum(t.sum() for output in flatten(batch.outputs) for t in floating_tensors(output))
        if loss.requires_grad:
            loss.backward()
        stats.append(batch.stats)
    return stats
