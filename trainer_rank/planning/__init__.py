"""Which items go together, and how one is split: functions of tokens and costs, with no torch."""
