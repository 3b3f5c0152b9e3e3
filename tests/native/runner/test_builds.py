"""The C code built in ways that the extension is not: for other processors, and with sanitizers."""

import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ggufsmith.container.types import NATIVE_TYPES
from ggufsmith.quant.codec import encode
from ggufsmith.runtime.backends.cpu import instruction_sets
from ggufsmith.runtime.backends.cpu.matrices import KERNEL_TYPES
from support import peers
from support.blocks import random_blocks
from support.fuzzing import seeds

RUNNER = Path(__file__).parents[3] / "src/ggufsmith/native/runner"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_TABLES = [
    ["isa/avx2.c", *AVX2],
    ["isa/avx512.c", *AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512vnni"],
]
UNUSED_AVX512 = '#include "program.h"\nconst struct kernels kernels_avx512;\n'
DRIVERS = {"every_table": ["pool.c"], "random_shapes": []}  # with what else each needs
ARM_TABLES = [["isa/neon.c"], ["isa/neon.c", "-march=armv8.2-a+dotprod", "-DWITH_DOTPROD"]]


def build(folder, compiler, flags, tables, dispatch=(), drivers=("every_table",)):
    """Returns the first driver's program. The others lie beside it."""
    if not shutil.which(compiler):
        peers.missing(f"needs {compiler}")
    units = [*tables, ["isa/scalar.c"], ["program.c", *dispatch]]
    flags = [*flags, "-ffp-contract=off", "-I."]

    def compile_unit(index):
        out = folder / f"{index}.o"
        peers.run(compiler, *flags, "-c", *units[index], "-o", out, cwd=RUNNER)
        return out

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, range(len(units))))
    for name in drivers:
        sources = Path(__file__).with_name(f"{name}.c"), *DRIVERS[name], *objects
        peers.run(compiler, *flags, *sources, "-o", folder / name, "-lm", "-pthread", cwd=RUNNER)
    return folder / drivers[0]


@cache
def weights_of(type):
    if type not in NATIVE_TYPES:
        return random_blocks(type, 100, 2304, largest=0.2)
    return encode(np.random.default_rng(0).normal(0, 0.05, (100, 2304)).astype(np.float32), type)


def assert_like_scalar(command, tables, folder, types=KERNEL_TYPES):
    for type in types:
        weights_of(type).tofile(folder / "weights")
        lines = peers.run(*command, type.id, folder / "weights").splitlines()
        errors = {name: float(error) for name, error in map(str.split, lines)}
        assert list(errors) == tables
        # A last bit may round a key or a value to the neighbouring F16.
        assert all(error < 5e-5 for error in errors.values()), (type, errors)


def test_neon_matches_scalar_under_qemu(tmp_path):
    if not shutil.which("qemu-aarch64"):
        peers.missing("needs qemu-aarch64, from qemu-user")
    program = build(tmp_path, "aarch64-linux-gnu-gcc", ["-O1", "-static"], ARM_TABLES)
    newer, older = (["qemu-aarch64", "-cpu", cpu, program] for cpu in ("neoverse-n1", "cortex-a72"))
    assert_like_scalar(newer, ["neon-dotprod", "neon", "scalar"], tmp_path)
    assert_like_scalar(older, ["neon", "scalar"], tmp_path, KERNEL_TYPES[:1])


def test_avx512_matches_scalar_with_its_instructions_in_plain_c(tmp_path):
    if "avx2" not in instruction_sets():
        pytest.skip("needs an x86-64 processor with AVX2")
    stand_in = Path(__file__).with_name("avx512_in_plain_c")
    source = tmp_path / "avx512.c"
    assembly = r'__asm__\("(\w+) %2, %1, %0" : "\+v"\((\w+)\) : "v"(.*), "v"(.*)\);'
    call = r"\2 = \1(\2, (__m512i)\3, \4);"
    source.write_text(re.sub(assembly, call, (RUNNER / "isa/avx512.c").read_text()))
    tables = [X86_TABLES[0], [source, *AVX2, f"-I{stand_in}", "-Iisa", "-Wno-psabi"]]
    program = build(tmp_path, "cc", ["-Og"], tables, ["-D__builtin_cpu_supports(feature)=1"])
    assert_like_scalar([program], ["avx512", "avx2", "scalar"], tmp_path)


def sanitized(folder, sanitizers, drivers):
    flags = ["-Og", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    tables = {"x86_64": X86_TABLES, "aarch64": ARM_TABLES}.get(platform.machine(), [])
    if tables is X86_TABLES and "avx512" not in instruction_sets():
        # It could not run, and takes the longest to compile; the linker needs only its name.
        (unused := folder / "unused.c").write_text(UNUSED_AVX512)
        tables = [X86_TABLES[0], [unused]]
    return build(folder, "cc", flags, tables, drivers=drivers)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The folder of both drivers. They share their kernels, which take a minute to compile."""
    sanitizers = "address,undefined,float-cast-overflow"
    return sanitized(tmp_path_factory.mktemp("checked"), sanitizers, list(DRIVERS)).parent


def test_sanitizers_find_nothing(checked, tmp_path):
    assert_like_scalar([checked / "every_table"], instruction_sets(), tmp_path)


def test_sanitizers_find_no_race(tmp_path):
    program = sanitized(tmp_path, "thread", ["every_table"])
    assert_like_scalar([program], instruction_sets(), tmp_path)


def test_fuzzed_shapes_pass_the_sanitizers_in_any_batches(checked):
    cases = seeds(3 * 6 * len(KERNEL_TYPES))  # three for each kind of kernel with each type
    types = (f"{type.id},{type.block_weights},{type.block_bytes}" for type in KERNEL_TYPES)
    command = [checked / "random_shapes", str(cases.start), str(cases.stop), *types]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.rpartition(b"\r")[2][:3000].decode()
    counts = [line.split() for line in done.stdout.decode().splitlines()]
    assert len(counts) == 6
    for kind, results, finite in counts:
        assert int(finite) > int(results) / 3, kind
