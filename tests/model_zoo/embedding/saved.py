"""Tiny models in the layout that sentence-transformers publishes, and pairs to train them on."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

_SIZES = {
    "bert": {"intermediate_size": 24, "max_position_embeddings": 64},
    "t5": {"d_ff": 24, "d_kv": 4},
    "qwen3": {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 4},
}


def tiny_model(
    folder, family="bert", width=16, pooling=None, dense=None, settings=None, general=None
):
    """Without `pooling` it is a plain model of transformers. A token is one character."""
    vocab = {each: n for n, each in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])}
    vocab |= {each: n for n, each in enumerate(string.ascii_letters + string.digits + ":", 4)}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")},
        padding_side="left" if family == "qwen3" else "right",
    ).save_pretrained(folder)
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(vocab), initializer_range=0.3, **sizes, **_SIZES[family]
    )
    torch.manual_seed(0)
    kind = transformers.T5EncoderModel if family == "t5" else transformers.AutoModel.from_config
    kind(config).save_pretrained(folder)
    if pooling is None:
        return str(folder)

    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **pooling})
    if dense:
        modules["2_Dense"] = "Dense"
        write(folder / "2_Dense/config.json", dense)
        linear = torch.nn.Linear(dense["in_features"], dense["out_features"])
        weights = {f"linear.{key}": each for key, each in linear.state_dict().items()}
        save_file(weights, folder / "2_Dense/model.safetensors")
        modules["3_Normalize"] = "Normalize"
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(modules.items())
    ]
    write(folder / "modules.json", listed)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 24, **(settings or {})})
    write(folder / "config_sentence_transformers.json", general or {"prompts": {}})
    return str(folder)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def pairs(count):
    """A query and its positive share a number."""
    return [
        {"query": f"find {n * 37}", "positive": f"{n * 37} is here" + "!" * (n % 5), "shop": n % 2}
        for n in range(count)
    ]


def write_pairs(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
