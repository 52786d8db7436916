"""Registers an op as `torch.ops.mid_fast.<name>`.

`torch.library.custom_op` would do, but its first call imports torch's compiler, which takes longer than most commands.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch


def define_op(name: str, run: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None) -> Any:
    """Returns the op, which changes none of its arguments. Its `schema` is by default that of `run`'s annotations."""
    untraced = torch._disable_dynamo(lambda *args, **options: run(*args, **options))  # it cannot mark a bound method

    def implementation(*args: Any, **options: Any) -> Any:
        return (untraced if "torch._dynamo" in sys.modules else run)(*args, **options)

    qualified = f"mid_fast::{name}"
    schema = schema or torch.library.infer_schema(run, mutates_args=())
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, "default", implementation)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.mid_fast, name).default
