"""Changes to MindSpore's own Python. Importing this imports MindSpore."""

from dryrun.mindspore.patches import checkpoints, host_reads, memory, parameters, program

MODULES = (program, memory, parameters, host_reads, checkpoints)
