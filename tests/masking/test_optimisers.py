"""The C back end under GCC and Clang: no merged shares and no secret branch in the binary."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from mantlet.masking import build
from mantlet.masking.layout import HOST_TILE, WeightLayout
from tests.masking.networks import CLANG, integer_model

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="steps x86-64 code"
)
COMPILERS = {"gcc": ["gcc"], "clang": CLANG}
BUILDS = [(level, widest) for level in ("-O0", "-O1", "-O2", "-Os", "-O3") for widest in (0, 4)]
BUILDS += [("-O3", 1), ("-O3", 2), ("-O3", 3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tool):
    folder = tmp_path_factory.mktemp("host")
    build(integer_model("tiny"), folder)
    kernels = folder / "model_kernels.h"
    kernels.write_text(kernels.read_text().replace("1024", "128"))  # less of the generator to step
    sources = [Path(__file__).with_name("step_probe.c"), "model_weights.c"]
    tiles = WeightLayout(integer_model("tiny").program, HOST_TILE).tiles
    flags = ["-O2", "-mno-red-zone", "-I.", f"-DTILES={tiles}"]
    subprocess.run([tool("gcc"), *flags, "-c", *sources], cwd=folder, check=True)
    return folder


def probe(folder, compiler, *flags):
    """Unmasked words, and steps at which the paths differ."""
    command = [*COMPILERS[compiler], "-std=c99", "-fPIE", *flags, "-c", "model.c"]
    subprocess.run(command, cwd=folder, check=True)
    objects = ["step_probe.o", "model.o", "model_weights.o"]
    subprocess.run(["gcc", *objects, "-Wl,-z,now", "-o", "probe"], cwd=folder, check=True)
    unmasked, paths_differ, steps = map(int, subprocess.check_output([folder / "probe"]).split())
    assert steps > 500
    return unmasked, paths_differ


@pytest.mark.parametrize(("level", "widest"), BUILDS)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_shares_stay_apart(folder, compiler, level, widest):
    assert probe(folder, compiler, level, f"-DMODEL_WIDEST={widest}") == (0, 0)


def changed(folder, tmp_path, old, new):
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    source = (copy / "model_kernels.h").read_text()
    assert old in source
    (copy / "model_kernels.h").write_text(source.replace(old, new))
    return copy


@pytest.mark.parametrize("compiler", COMPILERS)
def test_without_its_barriers_the_optimiser_unmasks_it(folder, tmp_path, compiler):
    copy = changed(folder, tmp_path, '__asm__("" : "+" REGISTER(value));', "")
    assert probe(copy, compiler, "-O2", "-DMODEL_WIDEST=0")[0] > 0


def test_a_merged_weight_is_caught(folder, tmp_path):
    merge = 'lanes x[2]; __asm__ volatile("" : : REGISTER(w[0] + w[1]));'
    assert probe(changed(folder, tmp_path, "lanes x[2];", merge), "gcc", "-O2")[0] > 0


def test_a_branch_on_a_share_is_caught(folder, tmp_path):
    branch = 'lanes x[2]; if (*in.share0 & 1) __asm__ volatile("nop");'
    assert probe(changed(folder, tmp_path, "lanes x[2];", branch), "gcc", "-O2")[1] > 0
