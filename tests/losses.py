"""Losses that people write, for the random workloads.

Each takes a micro-batch's requests and outputs, as lists of items, and returns a sum.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.architectures import build
from tests.reference import flatten
from trainer_rank.integrations import to_padded
from trainer_rank.outputs import floating_tensors

WIDE_VOCABULARY = 1024


@dataclass
class Body:
    """The state of a loop body: what it knows of the call, and its variables."""

    width: int  # of the call's padded tensors
    variables: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Loss:
    function: Callable
    fields: dict | None = None  # the outputs that it needs; None if any will do

    @property
    def needs_logits(self):
        return bool(self.fields and self.fields.get("logits"))


def light(body, inputs, outputs):
    """Gives every output a dense gradient and couples an item's requests, with no temporary."""

    def score(output):
        return sum(tensor.flatten()[::64].mean().float() for tensor in floating_tensors(output))

    return sum(torch.stack([score(output) for output in item]).logsumexp(0) for item in outputs)


def clipped_policy_gradient(body, inputs, outputs):
    """GRPO's, on tensors that are padded to the micro-batch's longest."""
    logprobs, entropy = (
        pad_sequence([getattr(output, name) for output in flatten(outputs)], batch_first=True)
        for name in ("target_logprobs", "entropy")
    )
    ratio, advantages = (logprobs - logprobs.detach()).exp(), torch.ones(len(logprobs), 1)
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(gain + 0.01 * entropy).sum()


def padded_cross_entropy(body, inputs, outputs):
    lengths = torch.tensor([len(request.input_tokens) for request in flatten(inputs)])
    mask = torch.arange(body.width) < lengths[:, None]
    logits = to_padded(flatten(outputs), mask).logits
    labels = torch.where(mask, 5, -100)
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


def _student_and_teacher(outputs, dtype):
    student = torch.cat([output.logits for output in flatten(outputs)]).to(dtype)
    return student.log_softmax(-1), student.detach().flip(1).log_softmax(-1)


def forward_kl(body, inputs, outputs):
    """In float32, and written in the loop itself, so its variables outlive the micro-batch."""
    student, teacher = _student_and_teacher(outputs, torch.float32)
    body.variables.update(student=student, teacher=teacher)
    return F.kl_div(student, teacher, reduction="sum", log_target=True)


def reverse_kl_in_16_bits(body, inputs, outputs):
    student, teacher = _student_and_teacher(outputs, torch.bfloat16)
    return (student.exp() * (student - teacher)).sum(dtype=torch.float32)


def jensen_shannon(body, inputs, outputs):
    student, teacher = _student_and_teacher(outputs, torch.float32)
    mixture = torch.stack([student, teacher]).logsumexp(0) - 0.693
    parts = (F.kl_div(mixture, x, reduction="none", log_target=True) for x in (student, teacher))
    return sum(parts).sum()


def z_loss_for_each_request(body, inputs, outputs):
    return sum(output.logits.float().logsumexp(-1).square().sum() for output in flatten(outputs))


def critic(body, inputs, outputs):
    """An MLP on the hidden states."""
    hidden = torch.cat([output.hidden_states for output in flatten(outputs)]).float()
    first, second = torch.full((hidden.shape[1], 1024), 0.01), torch.full((1024, 1), 0.01)
    return (F.gelu(hidden @ first) @ second).square().sum()


@functools.cache
def teacher_model():
    return build("llama", attention="sdpa", vocab_size=WIDE_VOCABULARY, num_hidden_layers=1)


def padded_teacher(body, inputs, outputs):
    """On-policy distillation: a second model scores the student's tokens, as a padded batch."""
    ids = pad_sequence([request.input_tokens for request in flatten(inputs)], batch_first=True)
    with torch.no_grad():
        logits = teacher_model()(input_ids=ids, attention_mask=ids > 0, use_cache=False).logits
        rewards = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0].float()
    logprobs = pad_sequence(
        [output.target_logprobs for output in flatten(outputs)], batch_first=True
    )
    return -(rewards * logprobs).sum()


def top_k_against_a_teacher(body, inputs, outputs):
    """The teacher's logits are made for one request at a time, in 16 bits."""

    def divergence(top):
        logits = torch.zeros(len(top.tokens), WIDE_VOCABULARY, dtype=torch.bfloat16)
        teacher = logits.log_softmax(-1).gather(1, top.tokens)
        return (top.logprobs.exp() * (top.logprobs - teacher)).sum()

    return sum(divergence(output.top_k) for output in flatten(outputs))


_LOGITS = {"logits": True}
LOSSES = {
    "light": Loss(light),
    "clipped policy gradient": Loss(clipped_policy_gradient, {"entropy": True}),
    "padded cross-entropy": Loss(padded_cross_entropy, _LOGITS),
    "forward KL": Loss(forward_kl, _LOGITS),
    "16-bit reverse KL": Loss(reverse_kl_in_16_bits, _LOGITS),
    "Jensen-Shannon": Loss(jensen_shannon, _LOGITS),
    "z-loss": Loss(z_loss_for_each_request, _LOGITS),
    "critic": Loss(critic, {"hidden_states": True}),
    "padded teacher": Loss(padded_teacher, {}),
    "top-k and a teacher": Loss(top_k_against_a_teacher, {"top_k": 20}),
}
