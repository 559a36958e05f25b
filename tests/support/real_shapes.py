"""The configs of the models that people run on a GPU."""


def _shape(vocabulary, hidden, mlp, layers, heads, kv_heads, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | heads | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "pad_token_id": None} | more


_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 8192}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 10000.0, "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1.0] * 48, "long_factor": [1.0 + i for i in range(48)]}  # made up

REAL_SHAPES = {
    "Llama-3.1-8B": ("llama", _shape(128256, 4096, 14336, 32, 32, 8, rope_parameters=_LLAMA3_ROPE)),
    "Phi-4-mini": ("phi3", _shape(200064, 3072, 8192, 32, 24, 8, rope_parameters=_LONG_ROPE, tie_word_embeddings=True)),
    "Phi-3-mini": ("phi3", _shape(32064, 3072, 8192, 32, 32, 32, sliding_window=2047)),  # heads of 96
    "Llama-3.2-1B": ("llama", _shape(128256, 2048, 8192, 16, 32, 8, rope_parameters=_LLAMA3_ROPE)),  # heads of 64
    "Qwen3-4B": ("qwen3", _shape(151936, 2560, 9728, 36, 32, 8, head_dim=128)),
}
