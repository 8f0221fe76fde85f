"""Context parallelism. A shard of tokens acts on a delta rule's state as S_out = transition S_in + offset."""

from .context import CPContext, build_cp_context
from .merge import merge_summaries

__all__ = ["CPContext", "build_cp_context", "merge_summaries"]
