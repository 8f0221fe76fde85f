"""Each private name in ops/utils/private.py still does what gattn needs. If one fails here, torch has moved it."""

import ast
import importlib
import re

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel

from helpers.isolated import run_as_user
from helpers.promises import RecordOps
from helpers.sources import VARIANT
from helpers.support import DEVICE, gattn
from helpers.tiny_models import process_group

private = gattn.ops.utils.private


def test_is_in_mode_or_transform():
    seen = [private.is_in_mode_or_transform()]
    with RecordOps():
        seen.append(private.is_in_mode_or_transform())
    torch.vmap(lambda x: seen.append(private.is_in_mode_or_transform()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(private.is_in_mode_or_transform())
    assert seen == [False, True, True, True]


def test_may_have_tangents():
    seen, x = [], torch.ones(())

    def look(y):
        seen.append((private.may_have_tangents([y]), private.may_have_tangents([x])))
        return y * 2

    look(x)
    torch.func.jvp(look, (x,), (x,))
    torch.func.jvp(torch.func.grad(look), (x,), (x,))
    assert seen == [(False, False), (True, False), (True, True)]


def test_is_exporting():
    class Flag(nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    zero = torch.zeros(())
    exported = [torch.export.export(Flag(), (zero,), strict=strict).module() for strict in (False, True)]
    compiled = torch.compile(Flag(), fullgraph=True, backend="eager")
    assert [module(zero).item() for module in (*exported, compiled, Flag())] == [1, 1, 0, 0]


def test_is_in_backward():
    seen, x = [private.is_in_backward()], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(private.is_in_backward()))
    (2 * x).backward()
    assert seen == [False, True]


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="fails"):
        private.assert_on_device(torch.tensor(False), "fails")


@process_group()
def test_process_group_named():
    world = torch.distributed.group.WORLD
    assert private.process_group_named(world.group_name) is world


@process_group()
def test_is_in_context_parallel_and_its_sharding():
    mesh = init_device_mesh(DEVICE, (1,))
    with context_parallel(mesh, buffers=[torch.ones(1, 4, device=DEVICE)], buffer_seq_dims=[1]):
        assert private.is_in_context_parallel() and private.context_parallel_sharding() == (mesh.get_group(), True)
    assert not private.is_in_context_parallel()


def test_remove_forward_pre_hooks():
    module, kept, unwanted = nn.Identity(), lambda *_: None, lambda *_: None
    module.register_forward_pre_hook(unwanted, with_kwargs=True)
    module.register_forward_pre_hook(kept)
    private.remove_forward_pre_hooks(module, lambda hook: hook is unwanted)
    assert private.torch_hooks(module) == [kept]


@process_group()
def test_active_ddp_module():
    seen, layer = [private.active_ddp_module()], nn.Linear(2, 2, device=DEVICE)
    layer.register_forward_hook(lambda *_: seen.append(private.active_ddp_module()))
    (wrapper := nn.parallel.DistributedDataParallel(layer))(torch.ones(2, device=DEVICE))
    assert seen == [None, wrapper]


@process_group()
def test_unshard_before_backward_of():
    layer, side_results = nn.Linear(2, 2, device=DEVICE), []
    layer.register_forward_hook(lambda module, *_: side_results.append(module.weight.square().sum()))
    model = nn.Sequential(fully_shard(layer, reshard_after_forward=True))
    expected = 2 * layer.weight.full_tensor().detach()
    fully_shard(model)(torch.ones(2, device=DEVICE))
    private.unshard_before_backward_of(layer, side_results[0])
    side_results[0].backward()
    assert torch.equal(layer.weight.grad.full_tensor(), expected)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_torch_hooks_and_has_forward_hooks(kind):
    module, own, shared = nn.Identity(), lambda *_: None, lambda *_: None
    assert (private.torch_hooks(module), private.has_forward_hooks(module)) == ([], False)
    with (
        getattr(module, f"register_{kind}_hook")(own),
        getattr(nn.modules.module, f"register_module_{kind}_hook")(shared),
    ):
        assert private.torch_hooks(module) == [own, shared]
        assert private.has_forward_hooks(module) == kind.startswith("forward")


def test_introduce_to_inductor(monkeypatch):
    """Under every torch, a chain of ops compiles without being printed."""

    def layers(x, fn, scale, base):
        post, comb, y = gattn.hc_pre(x, fn, scale, base)
        for _ in range(20):
            x, post, comb, y = gattn.hc_post_pre(y, x, post, comb, fn, scale, base)
        return gattn.hc_post(y, x, post, comb)

    importlib.import_module("torch._inductor.exc")
    monkeypatch.setattr(torch._inductor.exc.OperatorIssue, "operator_str", lambda *_: pytest.fail("it was printed"))
    inputs = [torch.full(shape, 0.1, device=DEVICE) for shape in [(1, 2, 16), (8, 32), (3,), (8,)]]
    with torch._inductor.config.patch(force_disable_caches=True):
        assert torch.equal(torch.compile(layers, fullgraph=True)(*inputs), layers(*inputs))


def test_replace_weight():
    module, ones = nn.BatchNorm1d(2), torch.ones(2)
    for name in ("bias", "running_mean"):
        private.replace_weight(module, name, ones)
    assert torch.equal(dict(module.named_parameters())["bias"], ones)
    assert dict(module.named_buffers())["running_mean"] is ones


def test_no_grad_module():
    assert torch.no_grad()(lambda: None).__globals__["__name__"] == private.NO_GRAD_MODULE


def test_replicate_method():
    assert private.REPLICATE_METHOD in nn.parallel.replicate.__code__.co_names
    assert type(getattr(nn.Identity(), private.REPLICATE_METHOD)()) is nn.Identity


def test_no_other_module_names_a_private_part_of_torch_or_triton():
    is_private = re.compile(r"(from )?(torch|nn|dist|triton|tl|gl|gluon)(\.\w+)*(\.| import )_[a-zA-Z]").match
    found = {
        path.relative_to(VARIANT).as_posix()
        for path in VARIANT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute | ast.ImportFrom) and is_private(ast.unparse(node))
    }
    assert found == {"ops/utils/private.py", "_ops.py"}  # the latter is generated, and names gattn's own namespace


def test_the_import_needs_none_of_them(tmp_path):
    script = f"""
        import kernels, pathlib, torch, torch._dynamo

        del torch.utils._python_dispatch.is_in_torch_dispatch_mode, torch._C._current_graph_task_id, torch._assert_async
        del torch._C._are_functorch_transforms_active, torch.distributed.distributed_c10d._resolve_process_group
        print(kernels.get_local_kernel(pathlib.Path({str(VARIANT)!r})).__all__)
    """
    assert run_as_user(script, cwd=tmp_path).strip() == str(gattn.__all__)
