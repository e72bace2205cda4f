"""`--engine` against a real llama-server, beside the server's own model."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import openai
import pytest
from safetensors.numpy import load_file

from benchmarks.servers import free_port, running
from pipelines.serving import server
from pipelines.serving.completions import engines
from pipelines.serving.predicting import Predictor
from registry.api import backend_of
from registry.planning.query import Query
from tests import chats
from tests.clients import client_of

pytestmark = [
    pytest.mark.services,
    pytest.mark.xdist_group("processes"),
    pytest.mark.filterwarnings("ignore:The vector used"),
]
HEADS = 4
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)


def write_gguf(writer, tensors):
    """llama.cpp has the two halves of each rotary head interleaved."""
    for name, values in tensors.items():
        if re.search(r"attn_[qk]\.weight(\.lora_b)?$", name):
            values = values.reshape(HEADS, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_base(folder, path):
    config = json.loads((folder / "config.json").read_text())
    tokenizer = chats.tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in chats.SPECIAL else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges(["q q"])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    saved = load_file(folder / "model.safetensors")
    write_gguf(writer, {NAMES.get_name(name, try_suffixes=[".weight"]): values for name, values in saved.items()})


def convert_adapter(folder):
    writer = gguf.GGUFWriter(path := folder.with_suffix(".gguf"), "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(
        gguf.Keys.Adapter.LORA_ALPHA, json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    )
    tensors = {}
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, side = re.fullmatch(r"base_model\.model\.(.*)\.lora_([AB])\.weight", name).groups()
        tensors[f"{NAMES.get_name(module)}.weight.lora_{side.lower()}"] = values
    write_gguf(writer, tensors)
    return str(path)


def answer_of(client, model):
    """The log-probabilities of the runners-up to its first tokens, and the answer itself."""
    (choice,) = client.chat.completions.create(
        model=model, messages=[chats.user("12 bbb")], temperature=0, max_tokens=8, logprobs=True, top_logprobs=2
    ).choices
    return [token.top_logprobs[1].logprob for token in choice.logprobs.content[:3]], choice.message.content


def test_each_date_has_our_own_log_probabilities_and_a_vector_that_is_not_loaded_is_refused(support, chat_base):
    convert_base(chat_base, "base.gguf")
    adapters = ",".join(map(convert_adapter, support.export("support", "out", adapter=True).values()))
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = ["llama-server", "-m", "base.gguf", "--lora", adapters, "--host", "127.0.0.1", "--port", port, "-t", 1]
    backend = backend_of(support)
    with (
        running([*command, "--offline", "-ctk", "f32", "-ctv", "f32", "-fa", "off"], Path("log"), f"{url}/health"),
        client_of(engines.application(backend, Query("support"), url, Path("unused"))) as engine,
        client_of(server.application(Predictor(backend, Query("support")))) as own,
    ):
        for model in ("support@2019", "support", "support@2020-03", "support@2019"):
            logprobs, answer = answer_of(own, model)
            assert answer_of(engine, model) == (pytest.approx(logprobs, abs=0.01), answer)
        options = {"model": "support", "messages": [chats.user("3 aaa")], "temperature": 0, "stream": True}
        *chunks, last = engine.chat.completions.create(**options, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "A new"
        assert last.usage.completion_tokens == len("A new") + 1
        support.add(support.resolve("support, 2020").save_adapter("new"), task="support", period=2022, base=chat_base)
        with pytest.raises(openai.InternalServerError, match="no adapter named support-2022-"):
            answer_of(engine, "support")
