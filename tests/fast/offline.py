"""Compile the kernels for a GPU that is not there. `python -m tests.fast.offline 90` prints one JSON row a kernel."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from math import prod
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tests.fast.sass import has_fused_lane_sum
from twinops.fast.common import configs
from twinops.fast.common.configs import for_device, is_tuned, launch_tables
from twinops.fast.conv import triton as conv
from twinops.fast.cross_entropy import triton as cross_entropy
from twinops.fast.delta_rule import triton as delta_rule
from twinops.fast.delta_rule._chunks import ScanCall
from twinops.fast.fp8 import triton as fp8
from twinops.fast.kda import triton as kda
from twinops.fast.kda._call import DecayGate
from twinops.fast.norm import triton as norm
from twinops.fast.op import FastOps
from twinops.fast.rotary import triton as rotary

CPU = torch.device("cpu")
KERNELS = FastOps(lambda device_type: "triton")


class AbsentGpu:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(architecture):
    """Yield a list, to which each launch in here adds its compiled kernel. Nothing runs."""
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernels.append(run(self, *args, **{**kwargs, "warmup": True}))

    driver.set_active(AbsentGpu(architecture))
    with ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "run", compile_only))
        stack.enter_context(patch.object(configs, "_capability", lambda device: divmod(architecture, 10)))
        yield kernels


def has_buffer_race(ttgir):
    """Return whether a matmul is left running on a tile with one buffer, which the loop's next load then overwrites."""
    single, in_flight = set(), False
    for line in ttgir.splitlines():
        result, *operands = re.findall(r"%[\w.]+", line) or [None]
        if ("memdesc_index" in line and "memdesc<1x" in line) or ("memdesc_trans" in line and operands[0] in single):
            single.add(result)
        elif "warp_group_dot_wait" in line:
            in_flight &= "pendings = 0" not in line
        elif "warp_group_dot" in line:
            in_flight |= "isAsync = true" in line and bool(single & set(operands))
        elif "copy_global_to_local" in line and in_flight:
            return True
    return False


def disassemble(kernel):
    """Return all of a kernel's SASS. Triton's own listing ends after 4,096 instructions."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)


def has_broken_descriptor(sass):
    """Return whether both halves of a wgmma descriptor are made from one register, as ptxas 12.8 sometimes does."""
    low = r"UIADD3 UR\d+, (UP\d), (UR\d+), 0x\w+, URZ ?;"
    high = r"UIADD3\.X UR\d+, \2, (?:0x40000040|-0x7fffffe0|-0x3ffffff0), URZ, \1"
    return re.search(rf"{low}(?:(?!\1,|\2,).)*?{high}", sass, re.DOTALL) is not None


def has_shared_conversion(ptx):
    """Return whether a pair of FP8 numbers is packed into a word and also read alone, which ptxas 12 can get wrong."""
    pairs = re.findall(r"cvt\.rn\.satfinite\S+\s+(%rs\d+)", ptx)
    packed = {pair for word in re.findall(r"mov\.b32\s+%r\d+, \{(%rs\d+), (%rs\d+)\}", ptx) for pair in word}
    return any(len(re.findall(rf"{pair}\b", ptx)) > 2 for pair in packed.intersection(pairs))


def launch_scan(dtype, keys, values, *, group=1, packed=True, tokens=256, states=True, by_channel=False):
    q, v = torch.empty(1, tokens, 2, keys, dtype=dtype), torch.empty(1, tokens, 2 * group, values, dtype=dtype)
    g, state = torch.empty(v.shape[:3]), torch.empty(1, 2 * group, keys, values) if states else None
    cu_seqlens = torch.tensor([0, tokens], dtype=torch.int32) if packed else None
    call = ScanCall(q, q, v, g, g, state, cu_seqlens, scale=1.0, l2norm=True)
    module, arguments = delta_rule, [call]
    if by_channel:
        gate = DecayGate(g[0, 0], torch.empty(2 * group * keys), None if packed else -5.0)
        module, arguments = kda, [call._replace(g=q.new_empty(*g.shape, keys)), gate]
    _, _, chunks = module.forward(*arguments, want_final=states)
    module.backward(*arguments, chunks, do=v, dfinal=state)


def launch_video(dtype, size, grid=(5, 8, 8)):
    q = torch.zeros(1, prod(grid), 2, size, dtype=dtype, requires_grad=True)
    KERNELS.video_sparse_attention(q, q, q, q, grid=grid, top_k=2).backward(q.detach())


def launch_decoding(dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    for outputs, swiglu in ((1024, False), (4112, False), (5632, True)):
        KERNELS.decode_linear(empty(2, 1024), empty(outputs, 1024), empty(outputs), swiglu=swiglu)
    for size, decays in ((128, (2,)), (256, (2, 256))):
        q, rates, taps = empty(2, 2, size), torch.empty(2), torch.empty(6 * size, 4)
        gates = empty(2, *decays), empty(2, 2), rates, torch.empty(decays)
        KERNELS.decode_delta_rule(q, q, q, *gates, torch.empty(2, 2, size, size), empty(2, *taps.shape), taps)
    for size in (128, 256, 512):
        KERNELS.decode_attention(empty(2, 4, size), *[empty(2, 9, 2, size)] * 2, torch.ones(2, dtype=torch.int64))


def launch_every_entry():
    tables = {folder: for_device(table, CPU) for folder, table in launch_tables().items()}
    for dtype, entries in tables["delta_rule"].items():
        for keys in entries:
            launch_scan(dtype, keys, 256, tokens=1024 if dtype == torch.bfloat16 else 256)  # long enough to be split
    launch_scan(torch.bfloat16, 128, 128, states=False)
    launch_scan(torch.bfloat16, 128, 128, packed=False, tokens=1)
    for dtype, entries in tables["kda"].items():
        for keys in entries:
            launch_scan(dtype, keys, 128, by_channel=True)
    launch_scan(torch.bfloat16, 128, 128, packed=False, tokens=1, states=False, by_channel=True)
    for dtype, entries in tables["sparse_attention"].items():
        for size in entries:
            launch_video(dtype, size)
    if is_tuned(CPU):  # other builds of the same entries, for the sake of the race on Hopper
        launch_video(torch.bfloat16, 128, (4, 8, 8))
        launch_video(torch.float16, 128)
        launch_scan(torch.bfloat16, 16, 32, packed=False, states=False)
    q = torch.zeros(1, 32, 1, 512, dtype=torch.bfloat16, requires_grad=True)
    KERNELS.frame_causal_attention(q, q, q, tokens_per_frame=16).backward(q.detach())
    for width in tables["norm"]:
        x = torch.empty(64, width)
        options = {"gate": None, "weight": x[0], "eps": 1e-6, "offset": 0.0, "round_first": False}
        norm.forward(x, residual=x, **options)
        norm.backward(x, dtotal=x, total=x, dresidual_dtype=None, **options)
    for width in tables["layer_norm"]:
        x = torch.empty(1, 64, width, requires_grad=True)
        KERNELS.modulated_layer_norm(x, x[:, 0], x[:, 0], x, x[:, 0])[0].backward(x.detach())
    for width in tables["norm_rotary"]:
        x, table = torch.empty(1, 64, width // 128, 128, requires_grad=True), torch.empty(64, 64)
        KERNELS.rms_norm_rotary(x, torch.empty(width), table, table).backward(x.detach())
    x = torch.empty(1, 64, 1024, dtype=torch.bfloat16)
    rotary.forward(x.view(1, 64, 8, 128), torch.empty(64, 64), torch.empty(64, 64), interleaved=True, sign=1.0)
    conv.forward(x, torch.empty(1024, 4), bias=None, positions=None, silu=True)
    conv.backward(x, x, torch.empty(1024, 4), bias=None, positions=None, silu=True)
    weight = torch.empty(1024, 1024, requires_grad=True)
    KERNELS.swiglu_mlp(x, weight, weight, weight).backward(x)
    KERNELS.gelu_mlp(x, weight, weight[0], weight, weight[0]).backward(x)
    if is_tuned(CPU):
        fp8.cast(weight, weight, None, torch.float8_e4m3fn, transposed=True, sums=False)
        fp8.cast(x[0], x[0], x[0], torch.float8_e5m2, transposed=True, sums=True)
    launch_decoding(torch.bfloat16)
    launch_decoding(torch.float32)
    logits, labels = torch.empty(8, 32000), torch.zeros(8, dtype=torch.int64)
    cross_entropy.softmax(logits, labels, logits.bfloat16())
    for words in (256, 259):
        weight = torch.zeros(words, 1024, dtype=torch.bfloat16, requires_grad=True)
        KERNELS.linear_cross_entropy(weight[:8], weight, labels).backward()


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as compiled:
        launch_every_entry()
    for kernel in dict.fromkeys(compiled):
        races = has_buffer_race(kernel.asm["ttgir"])
        broken = "wgmma" in kernel.asm["ptx"] and has_broken_descriptor(disassemble(kernel))
        races |= kernel.name == "_decode_delta_rule" and has_fused_lane_sum(disassemble(kernel))
        broken |= has_shared_conversion(kernel.asm["ptx"])
        facts = {"races": races, "broken": broken, "prefetches": "copy_global_to_local" in kernel.asm["ttgir"]}
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, **facts}))
