"""What Triton made of a kernel's loops and shared memory, read from its TTGIR."""

import re

OPERATION = r"( *)(?:(%[^\s:]+)(?::\d+)? = )?(\w+\.\w+)(.*)"  # its indent, result, name and the rest


def overlaps_steps(ttgir):
    """Whether a wgmma is left running into the next step of a loop in which the threads also read shared memory."""
    loops = re.findall(r"^(?=( +)[^\n]*scf\.for (.*?)^\1})", ttgir, re.MULTILINE | re.DOTALL)
    return any("ttg.local_load" in body and re.search(r"dot_wait .*pendings = [1-9]", body) for _, body in loops)


def buffers_read_in_branches(ttgir):
    """How many buffers each pipelined tile has, of those that are read in a branch within their loop.

    Triton puts a branch after the next step's loads. If the tile has one buffer, they overwrite it before it is read.
    """
    allocations, origins, branch_depths, read = [], {}, [], set()
    for line in ttgir.splitlines():
        if not (operation := re.match(OPERATION, line)):
            continue
        indent, result, name, rest = operation.groups()
        branch_depths = [depth for depth in branch_depths if depth < len(indent)]
        tiles = [origins[value] for value in re.findall(r"%[\w.$-]+", rest) if value in origins]
        origins.pop(result, None)  # names come again in other regions
        if name == "scf.if":
            branch_depths.append(len(indent))
        elif name == "ttg.local_alloc" and (shape := re.match(r" : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", rest)):
            origins[result] = len(allocations)
            allocations.append((int(shape[1]), len(indent)))
        elif name.startswith("ttg.memdesc_") and tiles:
            origins[result] = tiles[0]
        elif name in ("ttng.warp_group_dot", "ttg.local_load") and branch_depths:
            # A tile is allocated beside its loop, so a deeper branch is within the loop.
            read |= {tile for tile in tiles if branch_depths[-1] > allocations[tile][1]}
    return [allocations[tile][0] for tile in sorted(read)]


def count_abandoned_mbarriers(ttgir):
    """The allocations of mbarriers that are initialised, but neither waited on nor invalidated.

    Triton hands their shared memory to another buffer. The card still takes it for mbarriers, and writes their state
    over that buffer when it switches to another process.
    """
    outside = origins = {}  # by value, the line that allocated it. A partition has names of its own
    captures, depth, initialised, kept = [], 0, set(), set()
    for number, line in enumerate(ttgir.splitlines()):
        if partition := re.match(r"( *)partition\d+\((.*)", line):
            arguments = re.findall(r"(%[^\s:]+):", partition[2])
            depth, origins = len(partition[1]), dict(zip(arguments, captures, strict=True))
        elif operation := re.match(OPERATION, line):
            indent, result, name, rest = operation.groups()
            origins = origins if len(indent) > depth else outside
            operands = [origins.get(value) for value in re.findall(r"%[\w.$-]+", rest)]
            origins[result] = operands[0] if name.startswith("ttg.memdesc_") else number
            if name == "ttg.warp_specialize":
                captures = operands
            elif name == "ttng.init_barrier":
                initialised.add(operands[0])
            elif name in ("ttng.wait_barrier", "ttng.inval_barrier"):
                kept.add(operands[0])
    return len(initialised - kept)
