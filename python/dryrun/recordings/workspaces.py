"""Finds which call each recorded workspace belongs to.

Blocks are recorded on the host with an operator's name and no shapes, and kernels on the card,
some time later. Both lists are in the order of the program, which is what joins them.
"""

import bisect
import collections
import dataclasses

from dryrun.recordings.calls import Call
from dryrun.recordings.folder import MIB, Block

# The allocator adds this to each request, and then rounds it.
PAD = 32
# Between the host's clock and the card's, in nanoseconds.
_CLOCK_ERROR = 100_000
# Operators that have another name in a dry run.
_SERVED = {"aten::max_pool2d_with_indices_backward": "_max_pool2d_backward"}


@dataclasses.dataclass
class Attribution:
    # The workspace's block, for each call where that is known: 0 if it took none.
    sizes: dict[Call, int]
    found: list[Block] = dataclasses.field(default_factory=list)
    unattributed: list[Block] = dataclasses.field(default_factory=list)
    # Whether results were seen in larger blocks than they need. Workspaces then may be too.
    has_slack: bool = False

    def give(self, call: Call, block: Block) -> None:
        self.sizes[call] = block.bytes
        self.found.append(block)


def rounded(size: int) -> int:
    return (size + PAD + 511) // 512 * 512


def _name(operator: str) -> str:
    return operator.rpartition(":")[2].removesuffix("_")


def _holds(block: Block, call: Call) -> bool:
    """The allocator splits a large block only if more than 1 MiB would remain."""
    return any(
        each.bytes <= block.bytes <= rounded(each.bytes) + (MIB if each.bytes >= MIB else 0)
        for each in call.results
    )


def _results_before(blocks: list[Block], place: int) -> list[Block]:
    """The nearest blocks of the same operator that outlive this one."""
    own = blocks[place]
    return [
        block
        for block in blocks[max(place - 2, 0) : place]
        if block.operator == own.operator
        and (block.released is None or block.released > (own.released or 0))
    ]


def _brief_places(blocks: list[Block]) -> set[int]:
    """A workspace is freed before the next request, and follows its operator's results, if any."""
    return {
        place
        for place, block in enumerate(blocks)
        if block.released is not None
        and all(block.released <= after.allocated for after in blocks[place + 1 : place + 2])
        and (block.operator.endswith("_") or _results_before(blocks, place))
    }


def _pair_off(
    places: list[int], calls: list[Call], blocks: list[Block], brief: set[int]
) -> list[tuple[int, int | None]]:
    """For each of one operator's calls, the place of its last result and of its workspace.

    Empty unless every call has its blocks, and no block is left over.
    """
    pairs: list[tuple[int, int | None]] = []
    left = collections.deque(places)
    for number, call in enumerate(calls):
        if not left or blocks[left[0]].operator.endswith("_") or not _holds(blocks[left[0]], call):
            return []
        if blocks[left[0]].allocated > call.kernels[0].start + _CLOCK_ERROR:
            return []
        last = left.popleft()
        for _ in [result for result in call.results if result.shape][1:]:
            if left and left[0] not in brief and _holds(blocks[left[0]], call):
                last = left.popleft()
        has_workspace = bool(left) and left[0] in brief and left[0] <= last + 2
        # The next call's result can be as brief as a workspace.
        if has_workspace and number + 1 < len(calls) and _holds(blocks[left[0]], calls[number + 1]):
            has_workspace = len(left) > 1 and _holds(blocks[left[1]], calls[number + 1])
        pairs.append((last, left.popleft() if has_workspace else None))
    return [] if left else pairs


def _may_own(call: Call, blocks: list[Block], place: int, names: set[str]) -> bool:
    operator = blocks[place].operator
    if _name(operator) == "empty":
        # A custom operator's blocks are named after the function that it allocates with.
        is_named = not call.is_composite and _name(call.operators[0]) not in names
    else:
        is_named = _name(_SERVED.get(operator, operator)) in map(_name, call.operators)
    results = _results_before(blocks, place)
    return is_named and (operator.endswith("_") or any(_holds(each, call) for each in results))


def attribute(blocks: list[Block], calls: list[Call]) -> Attribution:
    """First come the operators whose blocks and calls pair off one to one.

    Each other workspace belongs to a call between its nearest such neighbours. Where that leaves
    a choice, every call that could own it stays unknown.
    """
    brief = _brief_places(blocks)
    places, numbers = collections.defaultdict(list), collections.defaultdict(list)
    for place, block in enumerate(blocks):
        places[_name(block.operator)].append(place)
    for number, call in enumerate(calls):
        numbers[_name(call.operators[0])].append(number)
    names = set(places)

    result = Attribution({call: 0 for call in calls if not call.has_temporaries})
    paired: dict[int, int] = {}
    for name, own in numbers.items():
        pairs = _pair_off(places[name], [calls[number] for number in own], blocks, brief)
        for number, (place, workspace) in zip(own, pairs, strict=False):
            paired[place] = number
            brief -= {place, workspace}
            sizes = [rounded(each.bytes) for each in calls[number].results]
            result.has_slack |= blocks[place].bytes not in sizes
            if workspace is not None:
                result.give(calls[number], blocks[workspace])

    anchors, settled = sorted(paired), {calls[number] for number in paired.values()}
    gaps = collections.defaultdict(list)
    for place in sorted(brief):
        at = bisect.bisect(anchors, place)
        first = paired[anchors[at - 1]] + 1 if at else 0
        end = paired[anchors[at]] if at < len(anchors) else len(calls)
        gaps[first, end, _name(blocks[place].operator)].append(place)
    doubtful = set()
    for (first, end, _), own in gaps.items():
        unlike = {
            (blocks[p].operator, *(b.bytes for b in _results_before(blocks, p))): p for p in own
        }
        between = [call for call in calls[first:end] if call not in settled]
        owners = [c for c in between if any(_may_own(c, blocks, p, names) for p in unlike.values())]
        chosen = owners if len(owners) == len(own) else [c for c in owners if c.has_temporaries]
        if len(chosen) == len(own) and all(
            _may_own(call, blocks, place, names) for call, place in zip(chosen, own, strict=True)
        ):
            for call, place in zip(chosen, own, strict=True):
                result.give(call, blocks[place])
        else:
            result.unattributed += (blocks[place] for place in own)
            doubtful.update(owners or between)
    result.sizes = {call: size for call, size in result.sizes.items() if call not in doubtful}
    return result
