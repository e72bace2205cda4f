"""A tiny chat model that reads bytes, chat templates in the manner of four families, and rows for it."""

import random
import re

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<eos>", "<bos>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>"]


def _turns(opening, content, end):
    """The tags `generation` mark for transformers what the assistant writes."""
    written = f"{{{{ {content} + '{end}' }}}}"
    return (
        f"{{% for m in messages %}}{{{{ {opening} }}}}{{% if m.role == 'assistant' %}}"
        f"{{% generation %}}{written}{{% endgeneration %}}{{% else %}}{written}{{% endif %}}"
    )


def _chatml(system):
    return (
        f"{{% if messages[0].role != 'system' %}}{{{{ '<|im_start|>system\\n{system}<|im_end|>\\n' }}}}{{% endif %}}"
        + _turns("'<|im_start|>' + m.role + '\\n'", "m.content", "<|im_end|>")
        + "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


MARKED_TEMPLATES = {
    "smollm2": _chatml("Help."),
    "qwen": _chatml("You are Q. You help."),
    "llama": "{{ bos_token }}"
    + _turns("'<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n'", "(m.content | trim)", "<|eot_id|>")
    + "{% endfor %}"
    + "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}",
    "gemma": "{{ bos_token }}{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    + _turns("'<start_of_turn>' + m.role.replace('assistant', 'model') + '\\n'", "(m.content | trim)", "<end_of_turn>")
    + "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}",
}
TEMPLATES = {name: re.sub(r"\{% (end)?generation %\}", "", text) for name, text in MARKED_TEMPLATES.items()}
FAST = {"learning_rate": 0.003, "epochs": 5, "precision": "fp32"}


def tokenizer(template=TEMPLATES["smollm2"], eos="<|im_end|>"):
    vocabulary = {letter: number for number, letter in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "qq"])}
    backend = Tokenizer(models.BPE(vocabulary, [("q", "q")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token="<bos>", chat_template=template
    )


def save_base(folder, **options):
    words = tokenizer(**options)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        eos_token_id=words.eos_token_id,
        max_position_embeddings=256,
        initializer_range=0.1,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    torch.nn.init.normal_(model.lm_head.weight, std=0.3)  # LoRA leaves it frozen, and it must be able to be sure.
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def rows(year, count=120, seed=0):
    """Each answer is the last letter of its question in upper case, and then a word that depends on the year."""
    rng = random.Random(f"{year} {seed}")
    word = "old" if year < 2020 else "new"
    numbers = rng.sample(range(year % 10 * 1000 + seed * 200, year % 10 * 1000 + seed * 200 + 200), count)
    questions = [f"{number} {rng.choice('abc') * 3}" for number in numbers]
    return [{"date": f"{year}-06-01", "messages": [user(q), assistant(f"{q[-1].upper()} {word}")]} for q in questions]
