"""Layers for a model's own Comba hooks. They have the arguments of fla's functions, and pass any others to the ops."""

from typing import Any

from torch import Tensor, nn

from ...ops import comba


class chunk_comba(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: Tensor | None,
        g: Tensor,
        beta: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
        cu_seqlens_cpu: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu)
        return comba.chunk_comba(q, k, v, p, g, beta, *options, **kwargs)


class fused_recurrent_comba(nn.Module):
    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        p: Tensor | None,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
        return comba.fused_recurrent_comba(q, k, p, v, g, beta, *options, **kwargs)
