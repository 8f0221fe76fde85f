"""Find the wgmmas in Hopper's machine code (SASS) whose shared-memory descriptors can't be trusted.

ptxas 12.8, which Triton 3.6 brings, sometimes builds a descriptor from a register that it never set, and the launch
ends in an illegal address. The known cases are transposed matmuls on tiles that are not pipelined.

Such a register holds whatever it was last used for, so it isn't enough to ask whether it was ever written. A true
descriptor is integer arithmetic on constants and on the thread's and block's ids. Call such a value *sound*. A dataflow
analysis checks that each descriptor is sound on every path to its wgmma. A *place* is a register or a spilled word.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

INSTRUCTION_BYTES = 16
# Each may also begin with a U, for its form on uniform registers.
ARITHMETIC = re.compile(r"U?(MOV|IMAD|IADD3|VIADD|VIADDMNMX|VIMNMX|LEA|LOP3|SHF|SGXT|BMSK|PRMT|SEL|R2UR|CS2R|S2U?R)")
CONSTANT = re.compile(r"U?RZ|SRZ|SR_TID\.X|SR_CgaCtaId|-?0x\w+|!?U?P[T\d]")  # a predicate only chooses among values


class Instruction(NamedTuple):
    conditional: bool
    name: str
    modifiers: list[str]
    operands: list[str]


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def parse(sass):
    """Instructions by address."""
    code = {}
    for address, guard, opcode, operands in re.findall(r"/\*([0-9a-f]+)\*/ +(@\S+ )?([\w.]+)(.*?);", sass):
        name, *modifiers = opcode.split(".")
        code[int(address, 16)] = Instruction(bool(guard), name, modifiers, [x.strip() for x in operands.split(",")])
    return code


def places(operand, count=1):
    """The `count` registers, or words of spilled registers, that begin at an operand. Anything else is its own name."""
    if register := re.match(r"[-~]?(U?R)(\d+)", operand):
        return [f"{register[1]}{int(register[2]) + word}" for word in range(count)]
    if spill := re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", operand):
        return [f"stack {int(spill[1] or '0', 16) + 4 * word}" for word in range(count)]
    return [operand] * count


def words_written(name, modifiers):
    if name.endswith("GMMA"):  # an accumulator of 64 x N, over 128 threads
        return int(modifiers[0].split("x")[1]) // 2
    if name in ("HMMA", "IMMA") or "128" in modifiers or (name == "LDSM" and "4" in modifiers):
        return 4
    return 2 if {"64", "WIDE"} & {*modifiers} or name == "CS2R" or (name == "LDSM" and "2" in modifiers) else 1


def writes(instruction):
    """Each place that it writes, with the places that make it sound, or None if nothing does."""
    _, name, modifiers, operands = instruction
    if re.fullmatch(r"U?LOP3|SHFL|R2UR|ATOMG?", name) and CONSTANT.fullmatch(operands[0]):
        operands = operands[1:]  # these name a predicate before their result
    count = words_written(name, modifiers)
    targets = places(operands[0], count)
    if name in ("STL", "LDL"):
        sources = [[place] for place in places(operands[1], count)]
    elif name == "SHFL" and "IDX" in modifiers:  # how a warp learns its number
        sources = [[operands[1].removesuffix(".reuse")]]
    elif ARITHMETIC.fullmatch(name):
        sources = [[place for x in operands[1:] for place in places(x, 2 if "64" in modifiers else 1)]] * count
    else:
        return dict.fromkeys(targets)
    return {
        target: {place for place in needed if not CONSTANT.fullmatch(place)}
        for target, needed in zip(targets, sources, strict=True)
    }


def successors(address, instruction):
    conditional, name, _, operands = instruction
    if name == "BRA":
        yield int(operands[-1], 16)
    if conditional or name not in ("BRA", "EXIT") or len(operands) > 1:
        yield address + INSTRUCTION_BYTES


def all_successors(code):
    """The control-flow graph.

    The listing lacks jump tables, such as the one that sends each warpgroup of a warp-specialised kernel to its code.
    Their targets are taken to be the instructions that no earlier one leads to.
    """
    following = {address: list(successors(address, instruction)) for address, instruction in code.items()}
    unreached = code.keys() - {0} - {to for address in code for to in following[address] if to > address}
    return following | {address: [*following[address], *unreached] for address in code if code[address].name == "BRX"}


def sound_places(code):
    """For each instruction that can be reached, the places that are sound on every path to it."""
    effects = {address: writes(instruction) for address, instruction in code.items()}
    paths, sound, pending = all_successors(code), {0: frozenset()}, {0}
    while pending:
        pending.remove(address := min(pending))
        before = sound[address]
        made = {place for place, needed in effects[address].items() if needed is not None and needed <= before}
        after = before.difference(effects[address]) | made
        if code[address].conditional:
            after &= before
        for following in paths[address]:
            if following in code and (following not in sound or not sound[following] <= after):
                sound[following] = sound.get(following, after) & after
                pending.add(following)
    return sound


def descriptors(instruction):
    """gdesc[URn] is A's descriptor in two registers and then B's. A's is unused if an operand before it holds A."""
    position, operand = next((i, x) for i, x in enumerate(instruction.operands) if x.startswith("gdesc["))
    return set(places(operand.removeprefix("gdesc["), 4)[0 if position == 1 else 2 :])


def unsound_wgmmas(sass):
    """The addresses of the wgmmas with an unsound descriptor, and of those to which no path was found."""
    code = parse(sass)
    wgmmas = {address: instruction for address, instruction in code.items() if instruction.name.endswith("GMMA")}
    assert wgmmas, "the listing has no wgmma, or was not understood"
    sound = sound_places(code)
    return [hex(address) for address, wgmma in wgmmas.items() if not descriptors(wgmma) <= sound.get(address, set())]


def has_serialized_wgmmas(sass):
    """Short of registers, ptxas waits after each wgmma of a kernel. Otherwise only a group's last one sets gsb0."""
    wgmmas = [each for each in parse(sass).values() if each.name.endswith("GMMA")]
    return len(wgmmas) > 1 and all("gsb0" in each.operands for each in wgmmas)
