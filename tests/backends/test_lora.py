"""An adapter is served as PEFT would, or refused by name."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MixtralConfig, MixtralForCausalLM

from gateway.core.errors import LoadError
from tests.support import oracle
from tests.support.engine import LocalEngine
from tests.support.models import edit_json

PROMPT = oracle.tokens(35)  # with its continuation, short of the LongRoPE border
BACKENDS = ["auto", "transformers"]
KINDS = [
    {"r": 1, "target_modules": ["q_proj", "v_proj"]},
    {"r": 64, "lora_alpha": 8, "use_rslora": True},
    {"r": 5, "target_modules": r".*\.(k|up)_proj"},
    {"rank_pattern": {"q_proj": 3, "layers.1.mlp.down_proj": 20}, "alpha_pattern": {"v_proj": 64}},
    {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
    {"exclude_modules": ["k_proj"], "init_lora_weights": "gaussian", "lora_dropout": 0.5},
]


def assert_one_batch_matches_peft(engine, base, adapters):
    rows = [*adapters, None, *adapters]
    results = engine.run(*(engine.request(PROMPT, adapter, score_prompt=True) for adapter in rows))
    bare = oracle.load(base)
    for adapter, result in zip(rows, results, strict=True):
        ids = PROMPT + result.tokens
        assert oracle.distance(result.logprobs, oracle.logprobs(oracle.load(base, adapter), ids)) <= oracle.EXACT
        assert not adapter or oracle.distance(result.logprobs, oracle.logprobs(bare, ids)) > 20 * oracle.EXACT


@pytest.mark.parametrize("backend", BACKENDS)
def test_different_adapters_and_the_base_in_one_batch(zoo, backend):
    base = zoo.model("llama")
    adapters = [zoo.adapter(base, seed=seed, **kind) for seed, kind in enumerate(KINDS)]
    assert_one_batch_matches_peft(LocalEngine(base, adapters, dtype="float32", backend=backend), base, adapters)


def test_pickled_weights_and_the_all_linear_shorthand(zoo):
    base = zoo.model("phi4")
    adapter = zoo.adapter(base)
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    edit_json(adapter / "adapter_config.json", target_modules="all-linear")
    assert_one_batch_matches_peft(LocalEngine(base, [adapter], dtype="float32"), base, [adapter])


def test_the_fallback_serves_what_the_error_says_it_does(zoo):
    base = zoo.model("llama")
    adapters = [zoo.adapter(base, use_dora=True), zoo.adapter(base, modules_to_save=["lm_head"]), zoo.adapter(base)]
    for adapter, key in zip(adapters, ["use_dora", "modules_to_save"], strict=False):
        with pytest.raises(LoadError, match=f'{key}.*backend = "transformers"'):
            LocalEngine(base, [adapter])
    assert_one_batch_matches_peft(LocalEngine(base, adapters, dtype="float32", backend="transformers"), base, adapters)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("task_type", "SEQ_CLS"),
        ("a_key_from_a_later_peft", 3),
        ("lora_alpha", "16"),
        ("use_rslora", "false"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(zoo, backend, key, value):
    adapter = zoo.adapter(zoo.model("llama"))
    edit_json(adapter / "adapter_config.json", **{key: value})
    with pytest.raises(LoadError, match=key):
        LocalEngine(zoo.model("llama"), [adapter], backend=backend)


def test_another_method_is_refused_by_name(zoo, tmp_path):
    peft.get_peft_model(oracle.load(zoo.model("llama")), peft.IA3Config()).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="IA3"):
        LocalEngine(zoo.model("llama"), [tmp_path])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_lora_on_the_embeddings_or_the_head(zoo, module):
    base = zoo.model("llama")
    adapter = zoo.adapter(base, target_modules=["q_proj", module])
    with pytest.raises(LoadError, match=module):
        LocalEngine(base, [adapter])
    assert_one_batch_matches_peft(
        LocalEngine(base, [adapter], dtype="float32", backend="transformers"), base, [adapter]
    )


Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(Q), Q),
        (lambda tensors: tensors.update({Q: torch.ones(8, 100)}), Q),
        (lambda tensors: tensors.update({Q.replace("layers.0", "layers.7"): torch.ones(8, 128)}), "layers.7"),
        (lambda tensors: tensors.update({"base_model.model.model.norm.weight": torch.ones(128)}), "model.norm"),
    ],
)
def test_every_tensor_is_used_or_named(zoo, backend, change, named):
    file = zoo.adapter(zoo.model("llama")) / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    with pytest.raises(LoadError, match=named):
        LocalEngine(zoo.model("llama"), [file.parent], backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_an_untrained_copy_of_the_embeddings_is_no_change(zoo, tmp_path, name, backend):
    base = zoo.model(name)
    model = oracle.load(base, zoo.adapter(base))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_one_batch_matches_peft(LocalEngine(base, [tmp_path], dtype="float32", backend=backend), base, [tmp_path])
    model.get_input_embeddings().weight.data[5] += 1
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(LoadError, match=r"embed_tokens|lm_head"):
        LocalEngine(base, [tmp_path], backend=backend)


def test_the_fallback_keeps_trained_embeddings_tied(zoo):
    base = zoo.model("llama3")
    adapter = zoo.adapter(base, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    assert_one_batch_matches_peft(
        LocalEngine(base, [adapter], dtype="float32", backend="transformers"), base, [adapter]
    )


def test_the_fallback_reads_module_names_from_an_older_transformers(zoo, tmp_path):
    """Mixtral's experts were separate modules, called w1, w2 and w3."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_local_experts": 2}
    config = MixtralConfig(vocab_size=400, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2, **shape)
    MixtralForCausalLM(config).save_pretrained(base := tmp_path / "base")
    peft.LoraConfig(r=4, target_modules=["w1", "w2", "w3"], task_type="CAUSAL_LM").save_pretrained(tmp_path)
    tensors = {}
    for expert in range(2):
        for name, (inputs, outputs) in {"w1": (32, 48), "w2": (48, 32), "w3": (32, 48)}.items():
            module = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, inputs) / 4
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, 4) / 4
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert_one_batch_matches_peft(LocalEngine(base, [tmp_path], dtype="float32"), base, [tmp_path])
