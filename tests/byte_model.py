"""A tiny GPT-2 with a byte-level tokenizer, which can spell any text."""

import torch
from tiny_models import randomised

CONTEXT = 160


def byte_tokenizer():
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # As in GPT-2, a space joins the next word, and a blank line may be one token.
    merges = [("Ċ", "Ċ"), ("Ġ", "c"), ("a", "t"), ("Ġc", "at")]
    pieces = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def save_byte_model(folder, family="gpt2", layers=1):
    import transformers

    (tokenizer := byte_tokenizer()).save_pretrained(folder)
    sizes = dict(num_hidden_layers=layers, hidden_size=16, num_attention_heads=2)
    sizes |= dict(max_position_embeddings=CONTEXT, vocab_size=len(tokenizer))
    sizes |= dict(intermediate_size=24) if family == "llama" else {}
    config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=0, eos_token_id=0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder
