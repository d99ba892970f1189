"""A compiled folder in a user's own project."""

import dataclasses
import platform
import subprocess

import pytest

from mantlet.masking import build
from tests.masking.networks import CLANG, ZIG, integer_model

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="emulates from x86-64"
)


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning:" not in done.stderr.lower() or "qemu" in command[0], done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    build(integer_model("threshold"), folder)
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"unmasked": True}, {"public_input": True, "weights": "flash"}], ids=str
)
@pytest.mark.parametrize("target", ["host", "cortex-m4", "cortex-m0"])
def test_no_warning_and_no_library_call(tmp_path, tool, target, options):
    build(
        integer_model("branches" if target != "host" else "tiny"),
        tmp_path,
        target=target,
        **options,
    )
    core = [] if target == "host" else [f"-mcpu={target}", "-mthumb"]
    gcc = tool("gcc" if target == "host" else "arm-none-eabi-gcc")
    for compiler in ([gcc], [*CLANG, *["--target=arm-none-eabi"] * bool(core)]):
        run(*compiler, *core, "-std=c99", "-O1", *STRICT, "-c", "model.c", cwd=tmp_path)
        needed = run(tool("nm"), "-u", "-j", "model.o", cwd=tmp_path).split()
        allowed = {"memcpy", "memset", "_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
        assert {name for name in needed if not name.startswith("model_")} <= allowed


def test_two_models_in_one_cpp_program(tmp_path, tool):
    names = ('a "quoted" \\ name??/', "*/ #error\n", "naïve")
    for name in ("first", "second"):
        model = dataclasses.replace(integer_model("tiny"), class_names=names)
        build(model, tmp_path / name, name=name, unmasked=name == "second")
        sources = [tmp_path / name / file for file in ("model.c", "model_weights.c")]
        flags = ["-std=c99", f"-D{name.upper()}_WIDEST=1", "-r", "-nostdlib"]
        run(tool("gcc"), *flags, *sources, "-o", tmp_path / f"{name}.o")
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "first/test_vectors.h"
        #include "second/test_vectors.h"
        int main() {
            const uint8_t seed[32] = {0};
            const char *names[] = FIRST_CLASS_NAMES;
            first_init(seed);
            if (second_predict(second_test_inputs[0]) != -1) return 1;
            second_init(seed);
            for (auto name : names) std::printf("%s|", name);
            return first_predict(first_test_inputs[1]) != first_test_labels[1]
                || second_predict(second_test_inputs[2]) != second_test_labels[2];
        }""")
    run(tool("g++"), "-std=c++11", *STRICT, "main.cpp", "first.o", "second.o", cwd=tmp_path)
    assert run(tmp_path / "a.out") == "|".join(names) + "|"


def test_the_host_example_builds_with_cmake(host, tool, tmp_path):
    run(tool("cmake"), "-S", host / "example", "-B", tmp_path, "-DCMAKE_C_FLAGS=-DMODEL_WIDEST=0")
    run("cmake", "--build", tmp_path)
    run(tmp_path / "example")


@on_x86_linux
def test_the_host_example_runs_on_cpus_without_the_newer_instructions(host, tool):
    run("make", f"CC={tool('gcc')}", "CFLAGS=-O1", cwd=host / "example")
    for cpu in ("qemu64", "Nehalem", "SandyBridge", "Haswell", "Haswell,-xsave"):
        run(tool("qemu-x86_64"), "-cpu", cpu, host / "example/example")


@on_x86_linux
def test_neon_gives_the_same_answers(host, tool, tmp_path):
    (tmp_path / "start.s").write_text(".global _start\n_start: bl main\nmov x8, #93\nsvc #0\n")
    (tmp_path / "memcpy.c").write_text(
        "void *memcpy(void *to, const void *from, unsigned long n) {"
        " while (n--) ((char *)to)[n] = ((const char *)from)[n]; return to; }"
    )
    sources = [*host.glob("*.c"), host / "example/main.c", "start.s", "memcpy.c"]
    flags = ["--target=aarch64-linux", "-O2", "-Wno-unused-command-line-argument", f"-I{host}"]
    run(*CLANG, *flags, "-c", *sources, cwd=tmp_path)
    run(*ZIG, "ld.lld", *tmp_path.glob("*.o"), "-o", "example", cwd=tmp_path)
    assert "simd128" in run(tool("nm"), tmp_path / "example")
    run(tool("qemu-aarch64"), tmp_path / "example")


def boot(tool, machine, elf):
    flags = ["-nographic", "-semihosting", "-monitor", "none", "-serial", "none"]
    return run(tool("qemu-system-arm"), "-M", machine, *flags, "-kernel", elf)


@pytest.mark.parametrize("level", ["-O0", "-Os", "-O3 -flto"])
def test_the_cortex_m4_example_boots(tmp_path, tool, level):
    build(integer_model("convolutions"), tmp_path, device="stm32f405")
    run("make", f"CC={tool('arm-none-eabi-gcc')}", f"CFLAGS={level}", cwd=tmp_path / "example")
    assert "PASS" in boot(tool, "netduinoplus2", tmp_path / "example/example.elf")


def test_the_cortex_m0_example_boots_on_a_real_m0(tmp_path, tool):
    """The micro:bit has its flash at zero, as the nRF52 has; the stack must fit its 16 KB."""
    build(integer_model("threshold"), tmp_path, target="cortex-m0", device="nrf52832")
    script = tmp_path / "link.ld"
    script.write_text(script.read_text().replace("LENGTH = 65536", "LENGTH = 16384"))
    tool("arm-none-eabi-gcc")
    run(tool("cmake"), "-S", tmp_path / "example", "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    assert "PASS" in boot(tool, "microbit", tmp_path / "build/example.elf")


def test_a_wrong_label_fails_the_example(tmp_path, tool):
    build(integer_model("tiny"), tmp_path, device="stm32f405")
    vectors = tmp_path / "test_vectors.h"
    vectors.write_text(vectors.read_text().replace("COUNT] = { ", "COUNT] = { 1 + "))
    run("make", f"CC={tool('arm-none-eabi-gcc')}", cwd=tmp_path / "example")
    with pytest.raises(AssertionError, match="FAIL"):
        boot(tool, "netduinoplus2", tmp_path / "example/example.elf")
