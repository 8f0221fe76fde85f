# The types of `_ops.py`, which each build generates so that its ops get a namespace of their own.
from typing import Any

ops: Any

def add_op_namespace_prefix(op_name: str) -> str: ...
