"""More recurrent architectures, outside the table that the random workloads draw from."""

from unittest import mock

from tests.architectures import ARCHITECTURES, build

_COMMON = ARCHITECTURES["qwen3"][1]
_OTHERS = {
    "mamba": ("mamba", dict(vocab_size=257, hidden_size=32, num_hidden_layers=1, state_size=4)),
    # Its time step has a lower limit, which padding must not get.
    "nemotron_h": (
        "nemotron_h",
        {key: value for key, value in _COMMON.items() if key != "num_hidden_layers"}
        | dict(
            hybrid_override_pattern="M*-",
            mamba_num_heads=8,
            mamba_head_dim=8,
            ssm_state_size=8,
            n_groups=1,
            chunk_size=16,
            time_step_min=0.05,
        ),
    ),
}


def build_recurrent(name, **options):
    with mock.patch.dict(ARCHITECTURES, _OTHERS):
        return build(name, **options)
