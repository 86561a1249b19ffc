"""What the tests of the Triton kernels share: the Triton that they need, the kernels' names, a faster interpreter."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

# Older interpreters fail on run-time loop bounds.
INTERPRETER = (3, 8)


def require_triton(oldest=(3, 6)):
    """Fail without a recent Triton. Skip only where a GPU tests the kernels instead, or off Linux, which has none."""
    try:
        found = import_module("triton").__version__
    except ImportError:
        found = None
    if found and tuple(map(int, found.split(".")[:2])) >= oldest:
        return
    wanted = ".".join(map(str, oldest))
    reason = f"the kernels are untested: this needs Triton {wanted} or later, and found {found or 'none'}"
    if torch.cuda.is_available() or sys.platform != "linux":
        pytest.skip(reason)
    pytest.fail(f"{reason}. Run `pip install 'triton>={wanted}'`.", pytrace=False)


def _kernels_in(files, language):
    sources = (path.read_text() for path in (Path(__file__).parents[2] / "fast").rglob(files))
    return {name for one in sources for name in re.findall(rf"(?ms)^@Kernel\n@{language}\.jit.*?^def (\w+)", one)}


FUSED_LOSS = _kernels_in("cross_entropy/_fused.py", "triton")  # these run only in bf16, with Hopper's table
FP8 = _kernels_in("fp8/triton.py", "triton")  # only on Hopper, and for no op
# Sparse attention's Gluon backend has tests of its own.
SPARSE, SPARSE_PLANNING = (_kernels_in("sparse_attention/gluon/*.py", language) for language in ("gluon", "triton"))


def kernel_names(language="triton"):
    """Return the name of every kernel in triton or gluon that the host can launch, except those above."""
    names = _kernels_in("*.py", language) - FUSED_LOSS - FP8 - SPARSE - SPARSE_PLANNING
    assert len(names) >= {"triton": 25, "gluon": 7}[language], names
    return names


def patch_once_for_each_launch():
    """Stop the interpreter patching the whole language again at each call of a helper, which is 40% of its time."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def keep_broadcast_masks_bool():
    """Stop the interpreter turning a scalar comparison into integers as it broadcasts it: 3.9 refuses such a mask."""
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_as_it_is(builder, shape, scalar):
        return splat(builder, shape, TensorHandle(scalar.data, language.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_as_it_is
