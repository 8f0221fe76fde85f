"""What Triton's pipeliner made of a kernel's loops, read from its TTGIR."""

import re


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
        if not (operation := re.match(r"( *)(?:(%[^\s:]+)(?::\d+)? = )?(\w+\.\w+)(.*)", line)):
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
