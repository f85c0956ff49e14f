"""The ways to spread a job over its cards, and Megatron's flags for each."""

import dataclasses
import itertools
from collections.abc import Iterator

from dryrun.planning.model import Model

_MICRO_BATCHES = (1, 2, 4, 8, 16)
# Megatron pads the vocabulary, so that each card's part is a multiple of this.
_VOCABULARY_UNIT = 128


@dataclasses.dataclass(frozen=True)
class Job:
    model: Model
    cards: int
    # Sequences in one step.
    global_batch: int
    length: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """Ranks are in Megatron's order: tensor-parallel ones are neighbours, and stages are blocks."""

    job: Job
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    zero_stage: int = 1
    micro_batch: int = 1
    recomputes: bool = False

    @property
    def stage_cards(self) -> int:
        return self.job.cards // self.pipeline

    @property
    def data(self) -> int:
        return self.stage_cards // self.tensor

    @property
    def micro_batches(self) -> int:
        return self.job.global_batch // (self.data * self.micro_batch)

    @property
    def tokens(self) -> int:
        """Of one micro-batch."""
        return self.micro_batch * self.job.length

    @property
    def stage_layers(self) -> int:
        return self.job.model.layers // self.pipeline

    @property
    def vocabulary(self) -> int:
        """One card's part."""
        return -(-self.job.model.vocabulary // (_VOCABULARY_UNIT * self.tensor)) * _VOCABULARY_UNIT

    def groups(self, stage: int) -> dict[str, range]:
        """Those of the stage's first rank. Experts are not split by tensor parallelism."""
        first, end = stage * self.stage_cards, (stage + 1) * self.stage_cards
        return {
            "tensor": range(first, first + self.tensor),
            "data": range(first, end, self.tensor),
            "expert": range(first, first + self.expert),
            "expert_data": range(first, end, self.expert),
            "pipeline": range(0, self.job.cards, self.stage_cards),
        }

    def step_seconds(self, first: float, last: float, update: float) -> float:
        """From one micro-batch's passes on the first stage and the last, one after the other."""
        filling = (self.pipeline - 1) * first + last
        return (self.micro_batches - 1) * max(first, last) + filling + update

    def flags(self, on_npu: bool) -> str:
        model = self.job.model
        sharding = "--use-custom-fsdp --data-parallel-sharding-strategy optim_grads"
        wanted = {
            f"--tensor-model-parallel-size {self.tensor}": True,
            "--sequence-parallel": self.tensor > 1,
            f"--pipeline-model-parallel-size {self.pipeline}": True,
            f"--expert-model-parallel-size {self.expert} --expert-tensor-parallel-size 1 "
            "--moe-token-dispatcher-type alltoall --moe-grouped-gemm": model.experts,
            "--moe-permute-fusion": model.experts,
            "--use-distributed-optimizer": self.zero_stage > 0,
            sharding: self.zero_stage == 2,
            f"{sharding}_params --init-model-with-meta-device": self.zero_stage == 3,
            "--recompute-granularity full --recompute-method uniform "
            "--recompute-num-layers 1": self.recomputes,
            f"--micro-batch-size {self.micro_batch} --global-batch-size {self.job.global_batch} "
            f"--seq-length {self.job.length} --bf16 --use-flash-attn": True,
            "--use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb": on_npu,
            "--no-gradient-accumulation-fusion": self.zero_stage > 1 or not on_npu,
        }
        return " ".join(flag for flag, holds in wanted.items() if holds)


def _dividing(*numbers: int) -> list[int]:
    least = min(number for number in numbers if number)
    return [each for each in range(1, least + 1) if not any(n % each for n in numbers)]


def every_layout(job: Job, cards_per_node: int) -> Iterator[Layout]:
    model = job.model
    for pipeline in _dividing(job.cards, model.layers):
        cards = job.cards // pipeline
        # Tensor parallelism across nodes never pays.
        tensors = _dividing(cards, model.key_heads, model.width, job.length, cards_per_node)
        experts = _dividing(cards, model.experts) if model.experts else [1]
        for tensor, expert in itertools.product(tensors, experts):
            has_copies = cards > tensor or (model.experts and cards > expert)
            # Stage 1 beats 0 in both memory and traffic. Megatron has 2 and 3 only without stages.
            stages = [0] if not has_copies else [1] if pipeline > 1 else [1, 2, 3]
            for choice in itertools.product(stages, _MICRO_BATCHES, (False, True)):
                if job.global_batch % (cards // tensor * choice[1]) == 0:
                    yield Layout(job, tensor, pipeline, expert, *choice)
