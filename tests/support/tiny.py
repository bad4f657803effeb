"""Tiny real models. Grouped-query attention and random norms and biases make layout errors show."""

import contextlib
import functools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 101  # odd, so that every tensor-parallel layout has to pad it
EOS = 0
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "a:{% if think is defined and think %}<think>{% endif %}"
)
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 16},
    "mistral": {"sliding_window": 24},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
}


def make_model(folder, family="llama", seed=0, shard_size="1GB", **changes):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    config = AutoConfig.for_model(family, **(settings | FAMILIES[family] | changes))
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.uniform_(*((-0.5, 0.5) if name.endswith("bias") else (0.5, 1.5)))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(0, 0.3)
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_scripted_model(folder, script):
    """Each reply takes one piece from each step of the script, in turn, and then ends.

    A piece is one token, whose embedding points to the next step. The layers add a little noise.
    """
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([piece for step in script for piece in step if len(piece) > 1])
    steps = [[tokenizer.convert_tokens_to_ids(piece) for piece in step] for step in [":", *script]]
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 2048}
    make_model(folder, tie_word_embeddings=False, initializer_range=0.05, **sizes)
    model = load_reference(folder)
    model.model.norm.weight.data.fill_(1)
    for axis, (pieces, following) in enumerate(zip(steps, [*steps[1:], [EOS]], strict=True)):
        model.model.embed_tokens.weight.data[pieces, axis] = 4
        model.lm_head.weight.data[following, axis] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_tokenizer():
    """One token for each printable ASCII character, in byte-level spelling."""
    symbols = ["<|end|>", *map(chr, range(33, 127)), "Ġ", "Ċ", "ĉ"]
    symbols += [f"ā{index}" for index in range(VOCAB_SIZE - 2 - len(symbols))]
    tokenizer = Tokenizer(models.BPE({s: index for index, s in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", unk_token="<|end|>"
    )
    fast.add_tokens(["<think>", "</think>"])
    fast.chat_template = CHAT_TEMPLATE
    return fast


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def change(trained, start):
    """All that training changed between two model folders, as one vector."""
    pairs = zip(
        load_reference(trained).parameters(), load_reference(start).parameters(), strict=True
    )
    return torch.cat([(after - before).flatten() for after, before in pairs]).detach()


def reference_logprobs(model, tokens, temperature=1.0):
    """The log-prob of every token but the first, one plain sequence at a time."""
    ids = torch.tensor(list(tokens), dtype=torch.long)
    logits = model(ids[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@contextlib.contextmanager
def forced_experts(model, recorded):
    """Make one sequence take recorded experts, [tokens, layers, k], wherever they aren't -1.

    Gives a dict that fills with each layer's own choices and those that it took.
    """
    config, choices = model.config, {}

    def force(layer, gate, inputs, outputs):
        logits, _, own = outputs
        taken = own if recorded is None else torch.tensor(recorded[:, layer], dtype=torch.long)
        taken = torch.where(taken < 0, own, taken)
        choices[layer] = own, taken
        if recorded is None:
            return outputs
        is_deepseek = config.model_type == "deepseek_v3"
        weights = (logits.sigmoid() if is_deepseek else logits.softmax(-1)).gather(1, taken)
        if getattr(config, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights * getattr(config, "routed_scaling_factor", 1), taken

    with contextlib.ExitStack() as hooks:
        for name, gate in model.named_modules():
            if name.endswith(".mlp.gate"):
                layer = int(name.split(".")[-3])
                hooks.enter_context(gate.register_forward_hook(functools.partial(force, layer)))
        yield choices


def write_tasks(path, count, seed=0):
    rng = random.Random(seed)
    rows = [
        {"id": f"t{index}", "prompt": f"Say {'x' * rng.randrange(12)}{index}", "answer": index}
        for index in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_embedding_model(folder, words):
    """A BERT that knows these words, with the fixed padding that sentence-transformers save."""
    from transformers import BertConfig, BertModel

    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", *dict.fromkeys(words)])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=32)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]")
    fast.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes))
    model.embeddings.word_embeddings.weight.data.normal_()
    model.save_pretrained(folder)
    return folder
