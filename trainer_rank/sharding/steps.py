"""The points in a call at which the ranks wait for one another.

`distributed` does the waiting. The steps are defined in this lower layer because several of them
lie around one forward or backward under FSDP2.
"""

from enum import Enum, unique


@unique
class Step(Enum):
    """Ranks send and compare a step's name. Its description is only for error messages."""

    # The public calls.
    LOOP = "forward_micro_batches()"
    FORWARD = "forward()"
    REDUCE = "reduce()"
    ALL_REDUCE = "the all-reduce of reduce()"
    WARM_UP = "the warm-up of the collectives"

    # A loop, under either engine.
    START_OF_LOOP = "the start of the loop"
    ASSIGN_ITEMS = "the assignment of items to ranks"
    NEXT_MICRO_BATCH = "the next micro-batch"
    WEIGHTS = "the comparison of the weights"
    END_OF_LOOP = "the end of the loop"

    # DDP.
    COUNT_TRAINED = "the count of trained parameters"
    ANY_GRADIENTS = "the exchange of gradient modes"
    BUFFERS = "the broadcast of the buffers at the start of forward() or a loop"
    LOOP_BODY = "the loop body"
    WEIGHTS_IN_DOUBT = "the start or end of a loop or backward"
    EARLIER_GRADIENTS = "the comparison of earlier gradients"
    SUM_GRADIENTS = "the sum of the gradients"
    MAP_LOGITS = "the backward of map_logits"
    BUCKET_SIZE = "the choice of a bucket size"

    # FSDP2.
    FORWARD_KEYS = "the exchange of adapters and gradient modes"
    SELF_CHECK = "the self-check"
    PLANS = "the exchange of plans"
    ADMISSION = "admission"
    CHILD_FORWARD = "a forward of the model"
    INSIDE_PASS = "one of FSDP2's collectives, or the end of a forward or backward of the model"
    END_OF_FORWARDS = "the end of the forwards"
    FORWARD_IN_BODY = "forward() in a loop's body"
    BACKWARD = "a backward"
    CHILD_BACKWARD = "a backward of the model"
    END_OF_BACKWARD = "the end of a backward"

    # Trouble. A rank sends one of these in place of the step that the others are at.
    OUT_OF_MEMORY = "a forward that ran out of memory"
    FAILED = "an error"
    LEFT = "an early exit"
    READ_FAILURE = "another rank's failure"
    SETTLE = "the clean-up after a failure"

    @property
    def description(self) -> str:
        return self.value
