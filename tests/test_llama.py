"""The example's Llama builder against numpy, and its chat against onnxruntime, on a tiny checkpoint."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.models.language import Reference, inputs_of
from examples import llama
from tests.graph.nets import reference
from tests.support import assert_close, random
from tests.test_examples import EXAMPLES, run

WIDTH, HIDDEN, HEADS, KEY_HEADS, SIZE, VOCABULARY = 32, 40, 4, 2, 8, 49152
CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
}
LAYER = {
    "input_layernorm.weight": (WIDTH,),
    "self_attn.q_proj.weight": (WIDTH, WIDTH),
    "self_attn.q_proj.bias": (WIDTH,),
    "self_attn.k_proj.weight": (KEY_HEADS * SIZE, WIDTH),
    "self_attn.v_proj.weight": (KEY_HEADS * SIZE, WIDTH),
    "self_attn.o_proj.weight": (WIDTH, WIDTH),
    "post_attention_layernorm.weight": (WIDTH,),
    "mlp.gate_proj.weight": (HIDDEN, WIDTH),
    "mlp.up_proj.weight": (HIDDEN, WIDTH),
    "mlp.down_proj.weight": (WIDTH, HIDDEN),
}
SHAPES = {
    **{f"model.layers.0.{name}": shape for name, shape in LAYER.items()},
    "model.embed_tokens.weight": (VOCABULARY, WIDTH),
    "model.norm.weight": (WIDTH,),
    "lm_head.weight": (VOCABULARY, WIDTH),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    weights = {name: random(shape, seed=n) / 2 for n, (name, shape) in enumerate(SHAPES.items())}
    save_file(weights, folder / "model.safetensors")
    shutil.copy(llama.find_file(llama.SMOLLM2, "tokenizer.json"), folder)
    return str(folder)


def last_logits(weights, tokens):
    w = {name.removeprefix("model.").removeprefix("layers.0."): array for name, array in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def rotated(x):
        rates = CONFIG["rope_theta"] ** -(np.arange(0, SIZE, 2) / SIZE)
        pairs = x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]
        return pairs * np.exp(1j * np.arange(len(x))[:, None, None] * rates)

    x = w["embed_tokens.weight"][tokens].astype("float64")
    normed = norm(x, "input_layernorm")
    q, k, v = (linear(normed, f"self_attn.{one}_proj").reshape(len(x), -1, SIZE) for one in "qkv")
    k, v = (one.repeat(HEADS // KEY_HEADS, 1) for one in (k, v))
    odds = np.exp((rotated(q)[-1] * rotated(k).conj()).real.sum(-1, keepdims=True) / SIZE**0.5)
    x = x[-1:] + linear(((odds * v).sum(0) / odds.sum(0)).ravel(), "self_attn.o_proj")
    gate, up = (linear(norm(x, "post_attention_layernorm"), f"mlp.{one}_proj") for one in ("gate", "up"))
    return linear(norm(x + linear(gate / (1 + np.exp(-gate)) * up, "mlp.down_proj"), "norm"), "lm_head")


def test_the_built_model_is_a_llama_and_its_caches_continue_it(checkpoint):
    model, tokens = Reference(llama.build(checkpoint)), [5, 900, 31, 4000, 7]
    weights = load_file(f"{checkpoint}/model.safetensors")
    assert_close(*model.run(inputs_of(tokens[:3])), last_logits(weights, tokens[:3]))
    assert_close(*model.run(inputs_of(tokens[3:], 3)), last_logits(weights, tokens))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_are_within_a_step_of_the_real_ones(bits):
    weights, graph = random((6, 40)) * np.arange(6, dtype="float32")[:, None], llama.Graph()
    graph.product("x", weights, "y", llama.Quantization(bits, 32))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    (decoded,) = reference(graph.model([x], [y]), {"x": np.eye(40, dtype="float32")})
    steps = np.abs(weights).max(1) / 2 ** (bits - 1)
    assert (np.abs(decoded - weights.T) <= steps).all()
    assert np.abs(decoded - weights.T).mean() < steps.mean() / 3


def test_another_architecture_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"rope_scaling": {"factor": 8}}))
    with pytest.raises(ValueError, match="rope_scaling"):
        llama.build(str(tmp_path))


def test_a_chat_in_small_chunks_equals_the_reference_on_whole_turns(checkpoint, tmp_path):
    options = ["--checkpoint", checkpoint, "--int4", "--dtype=float32", "--chunk=7", "--tokens=4"]
    options += ["--context=128"]
    printed = run("generate.py", tmp_path, "Hello", "Again", *options)

    tokenizer = Tokenizer.from_file(f"{checkpoint}/tokenizer.json").compile()
    network, expected = llama.build(checkpoint, llama.Quantization()), ""
    system = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    tokens = list(tokenizer.encode(system).ids)
    for message in ("Hello", "Again"):
        turn = f"<|im_end|>\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
        tokens += tokenizer.encode(turn).ids
        for _ in range(4):
            tokens.append(int(Reference(network).run(inputs_of(tokens))[0].argmax()))
        expected += tokenizer.decode(tokens[-4:]) + "\n"
    assert printed == expected


def test_a_context_past_the_models_positions_is_refused(checkpoint):
    command = [sys.executable, EXAMPLES / "generate.py", "Hello", "--checkpoint", checkpoint, "--context=129"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "generate: --context cannot pass the model's 128 positions\n",
    )
