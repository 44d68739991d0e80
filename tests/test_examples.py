"""The examples run as a user would start them."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, folder, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo_shows_the_kernels_and_matches_onnxruntime(tmp_path):
    output = run("demo.py", tmp_path)
    assert "conv" in output
    assert "onnxruntime" in output


def test_classify_recognises_the_photograph_in_both_precisions(tmp_path):
    lines = run("classify.py", tmp_path).splitlines()
    assert [line.split()[:2] for line in lines] == [["float32:", "espresso"], ["float16:", "espresso"]]


@pytest.mark.whole_models
def test_generate_gives_the_32_tokens_that_transformers_does(tmp_path):
    """The text is that of greedy decoding in float32 by transformers 5.27.1 on torch 2.14.1."""
    assert run("generate.py", tmp_path, "Why is the sky blue?", "--dtype=float32", "--tokens=32") == (
        "The sky is blue because of a process called Rayleigh scattering. This is the scattering of light by "
        "tiny particles in the atmosphere, specifically nitrogen and oxygen molecules.\n"
    )
