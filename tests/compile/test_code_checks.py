"""The checks on compiled code catch the compilers' faults, and pass what is right."""

import pytest

from helpers.sass import has_serialized_wgmmas, unsound_wgmmas
from helpers.ttgir import buffers_read_in_branches, count_abandoned_mbarriers

# UR4 to UR7 are sound but for UR6, which each case sets its own way. R9 holds data.
PROLOGUE = "LDG.E R9, desc[UR60][R2.64]; UMOV UR4, 0x40; UMOV UR5, URZ; UMOV UR7, 0x40000040"
WGMMA = "HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4].tnspB, R24"
SOUND = {
    "a constant": "UMOV UR6, 0x80",
    "the warp's number": "S2R R0, SR_TID.X; SHFL.IDX PT, R3, R0, RZ, 0x1f; LOP3.LUT P0, R3, R3, 0x4, RZ; R2UR UR6, R3",
    "a pair": "UIADD3.64 UR6, UR4, 0x2, URZ",
    "spilled": "CS2R R2, SRZ; STL.64 [R1+0x8], R2; STL [R1], R9; LDL.LU R9, [R1+0xc]; R2UR UR6, R9",
    "set on both paths": "@P0 BRA 0x70; UMOV UR6, 0x1; BRA 0x80; UMOV UR6, 0x2",
    "counted up in a loop": "UMOV UR6, URZ; UIADD3 UR6, UR6, 0x1, URZ; @P0 BRA 0x50",
}
UNSOUND = {
    "never set": "NOP",
    "made from one never set": "VIADD R3, R8, 0x2; R2UR UR6, R3",
    "left over from data": "R2UR UR6, R9.reuse",
    "half a pair never set": "UMOV UR8, 0x1; UIADD3.64 UR6, UR8, 0x2, URZ",
    "overwritten by a wide load": "MOV R15, 0x1; LDS.128 R12, [R9]; R2UR UR6, R15",
    "another word was spilled": "STL [R1+0x8], RZ; LDL R3, [R1+0xc]; R2UR UR6, R3",
    "set under a predicate": "@UP0 UMOV UR6, 0x1",
    "set on one path": "@P0 BRA 0x60; UMOV UR6, 0x1",
    "lost in a loop's first step": "MOV R3, RZ; R2UR UR6, R3; MOV R3, R9; @P0 BRA 0x50",
    "on no known path": "UMOV UR6, 0x1; EXIT",
}


def listing(*parts):
    lines = "; ".join(parts).split("; ")
    return "\n".join(f"  /*{16 * number:04x}*/  {line} ;  /* 0x000fe200 */" for number, line in enumerate(lines))


def test_serialized_wgmmas():
    waited = f"{WGMMA}, gsb0; WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert has_serialized_wgmmas(listing(PROLOGUE, waited, waited, "EXIT"))
    assert not has_serialized_wgmmas(listing(PROLOGUE, WGMMA, waited, "EXIT"))
    assert not has_serialized_wgmmas(listing(PROLOGUE, "EXIT"))


@pytest.mark.parametrize("case", SOUND | UNSOUND)
def test_descriptors(case):
    found = unsound_wgmmas(listing(PROLOGUE, (SOUND | UNSOUND)[case], WGMMA, "EXIT"))
    assert len(found) == (case in UNSOUND)


@pytest.mark.parametrize(("setup", "expected"), [("UMOV UR7, URZ", []), ("NOP", ["0x70"])])
def test_a_jump_table_leads_to_a_warpgroup_that_begins_with_a_loop(setup, expected):
    before = f"UMOV UR6, 0x1; {setup}; BRX R2 -0x30; NOP; EXIT; NOP; @P0 BRA 0x50"
    assert unsound_wgmmas(listing(before, WGMMA.replace("gdesc", "R16, gdesc"), "EXIT")) == expected


def test_an_operand_in_registers_needs_no_descriptor():
    from_registers = WGMMA.replace("gdesc", "R16, gdesc")
    assert unsound_wgmmas(listing("UMOV UR6, 0x1; UMOV UR7, URZ", from_registers, WGMMA)) == ["0x30"]


LOOP = """
    %k = ttg.local_alloc : () -> !ttg.memdesc<1x64x128xbf16, #shared, #smem, mutable>
    %rope = ttg.local_alloc : () -> !ttg.memdesc<2x64x64xbf16, #shared, #smem, mutable>
    %total:2 = scf.for %step = %c0 to %steps step %c1 iter_args(%a = %zero, %b = %zero) -> (...) {
      %0 = ttg.memdesc_index %k[%c0] : ...
      %1 = ttg.memdesc_trans %0 {order = array<i32: 1, 0>} : ...
      %2 = ttg.memdesc_index %rope[%slot] : ...
      %3 = scf.if %true -> (...) {
        %5 = ttng.warp_group_dot %q, INSIDE, %a : ...
      }
      %4 = ttng.warp_group_dot %q, AFTER, %b : ...
    }
"""


@pytest.mark.parametrize(("inside", "after", "buffers"), [("%1", "%2", [1]), ("%2", "%1", [2]), ("%q", "%1", [])])
def test_buffers_are_counted_for_the_tiles_read_in_a_branch(inside, after, buffers):
    loop = LOOP.replace("INSIDE", inside).replace("AFTER", after)
    assert buffers_read_in_branches(loop) == buffers
    assert buffers_read_in_branches(f"  scf.if %around_the_loop {{{loop}  }}") == buffers


@pytest.mark.parametrize(
    ("in_partition", "afterwards", "count"),
    [
        ("ttng.wait_barrier %stage, %phase", "tt.return", 0),
        ("ttng.arrive_barrier %stage, 1", "ttng.inval_barrier %stage", 0),
        ("ttng.arrive_barrier %stage, 1", "tt.return", 1),
        ("ttng.wait_barrier %arg0, %phase", "tt.return", 1),
    ],
)
def test_an_mbarrier_must_be_waited_on_or_invalidated(in_partition, afterwards, count):
    kernel = f"""
    %other = ttg.local_alloc : () -> !ttg.memdesc<1xi64>
    %barriers = ttg.local_alloc : () -> !ttg.memdesc<3x1xi64>
    %stage = ttg.memdesc_index %barriers[%c0]
    ttng.init_barrier %stage, 1
    ttg.warp_specialize(%other, %barriers)
    partition0(%arg0: !ttg.memdesc<1xi64>, %arg1: !ttg.memdesc<3x1xi64>) num_warps(4) {{
      %stage = ttg.memdesc_index %arg1[%c0]
      {in_partition}
    }}
    {afterwards}
    """
    assert count_abandoned_mbarriers(kernel) == count
