"""Small models of other libraries, with weights large enough for every part to matter."""

import warnings

import pytest
import torch

from iclprobe.tasks import TextRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.lens import HAS_HOOKED_TRANSFORMER

only_on_3 = pytest.mark.skipif(not HAS_HOOKED_TRANSFORMER, reason="4.x has no HookedTransformer")


@torch.no_grad()
def randomised(module, seed=0):
    generator = stream(seed, "tiny")
    for weight in module.parameters():
        weight.add_(0.3 * torch.randn(weight.shape, generator=generator))
    return module


def save_language_model(kind, folder):
    """A model of some family, with a tokenizer that knows the words of text retrieval."""
    import transformers
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    words = ["<s>", "<unk>", "a", *TextRetrieval().words[:-1]]
    words += [f" w{index}" for index in range(64 - len(words))]
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\S+|\n"), "isolated")
    special = {"bos_token": "<s>", "eos_token": "<s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = dict(num_hidden_layers=2, hidden_size=16, num_attention_heads=2, vocab_size=64)
    sizes |= dict(max_position_embeddings=48, bos_token_id=0, eos_token_id=0)
    gated = dict(intermediate_size=24, num_attention_heads=4, num_key_value_heads=2, head_dim=4)
    neo = {"attention_types": [[["global", "local"], 1]]}
    family, settings = {
        "gpt2": ("gpt2", {}),
        "unscaled-gpt2": ("gpt2", {"scale_attn_weights": False}),
        "llama": ("llama", gated | {"rope_theta": 500.0}),
        "qwen": ("qwen2", gated),
        "gemma": ("gemma", gated),
        "cohere": ("cohere", gated | {"logit_scale": 0.5}),
        "hunyuan": ("hunyuan_v1_dense", gated),
        "pythia": ("gpt_neox", {"intermediate_size": 24, "rotary_pct": 0.5}),
        "gpt-neo": ("gpt_neo", neo),
        "short-sighted-gpt-neo": ("gpt_neo", neo | {"window_size": 3}),
        "gpt-j": ("gptj", {"rotary_dim": 4}),
        "post-norm-opt": ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
        "opt": ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    }[kind]
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def bridge(folder):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(str(folder), device="cpu")


def hooked_transformer(**settings):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    usual = dict(n_layers=2, d_model=16, n_heads=2, d_head=8, n_ctx=12, act_fn="relu", device="cpu")
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        return randomised(HookedTransformer(HookedTransformerConfig(**usual | settings)))
