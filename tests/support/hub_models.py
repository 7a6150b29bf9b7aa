"""Builds tiny transformers models with random weights, and saves them as the hub would hold them."""

import torch

WORDS = ["good", "bad", "film", "plot", "very", "not", "a", "dull"]
VOCABULARY = {word: index for index, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
TEXTS = ["good", "not a very good film", "bad plot", "a very very dull plot not a good film", "dull film not good"]

TOKEN_IDS = {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
DECODER_LAYERS = LAYERS | {"num_key_value_heads": 1, "head_dim": 8}
_BOTH_SIDES = {"d_model": 16, "max_position_embeddings": 32} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}

TEXT_SIZES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet", "deberta", "deberta-v2", "gpt_neox"], LAYERS),
    **dict.fromkeys(["albert", "electra", "convbert"], LAYERS | {"embedding_size": 16}),
    **dict.fromkeys(["llama", "mistral", "qwen2", "gemma2"], DECODER_LAYERS),
    **dict.fromkeys(["bart", "mbart"], _BOTH_SIDES),
    **dict.fromkeys(["t5", "mt5"], _T5 | {"num_decoder_layers": 1}),
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24},
    "modernbert": LAYERS | {"cls_token_id": 0, "sep_token_id": 2, "num_hidden_layers": 2},
    "longformer": LAYERS | {"attention_window": 4},
    "fnet": {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 24},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 24},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "opt": {
        "hidden_size": 16,
        "word_embed_proj_dim": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "ffn_dim": 24,
    },
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "falcon": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "mixtral": DECODER_LAYERS | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "time_step_rank": 3},
}


def make_tokenizer(pad_token="<pad>", template="<s> $A </s>"):
    """Return a word-level tokenizer that wraps each text as the template says."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special_tokens = [("<s>", 0), ("</s>", 2)]
    core.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=special_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        unk_token="<unk>",
        pad_token=pad_token,
        model_input_names=["input_ids", "attention_mask"],
    )


def save_text_model(folder, kind, tokenizer=None, head="AutoModelForSequenceClassification", **settings):
    """Save a text model and its tokenizer, and return both."""
    import transformers

    tokenizer = tokenizer or make_tokenizer()
    settings = TEXT_SIZES[kind] | TOKEN_IDS | {"initializer_range": 0.3} | settings
    model = getattr(transformers, head).from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def logits_one_by_one(model, tokenizer, texts, **options):
    """Return the logits of plain inference, in which no text is padded."""
    return torch.cat([model(**tokenizer(text, return_tensors="pt", **options)).logits for text in texts])


def make_language_model(kind, seed=0, **settings):
    """Return a model that generates, and its tokenizer. A prompt ends without a closing token, as it would in use."""
    import transformers

    settings = TEXT_SIZES[kind] | TOKEN_IDS | {"initializer_range": 0.5, "tie_word_embeddings": False} | settings
    config = transformers.AutoConfig.for_model(kind, **settings)
    head = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    return head.from_config(config).eval(), make_tokenizer(template="<s> $A")


def generate_one_by_one(model, tokenizer, prompts, max_new_tokens):
    """Return the answers of plain greedy generation. A prompt is a text, or a list of messages for a chat template."""
    answers = []
    for prompt in prompts:
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=max_new_tokens)[0]
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        answers.append(tokenizer.decode(ids[start:], skip_special_tokens=True).strip())
    return answers
