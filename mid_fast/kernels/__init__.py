"""Triton kernels and their launchers. Nothing here knows of the network that uses them.

`<op>_kernel` states its formula. The launcher `<op>` takes the arguments of the op of that name in `mid_fast.ops`,
which documents them. `bundles` defines the words that all of them use.
"""
