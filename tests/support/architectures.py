"""Tiny models of any architecture in transformers' auto classes, and made-up examples for each kind of head."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, IMAGE, IMAGE_TOKEN, CLASSES = 64, 32, 63, 3
#: Windows and the like end here, so that the first step stays below them and later steps go beyond.
WINDOW = 36
_MOST_WEIGHTS = 6_000_000
_SIZES = {
    r"hidden_size|d_model|n_embd|dim|emb_dim|(word_|input_|output_)?embed(ding)?_(proj_)?(dim|size)": 32,
    r"(pooler|projection|true|output|mm|out)_(hidden_)?(size|dim)|d_embed|hidden_dim|classifier_proj_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|d_inner|n_inner|dff|dim_ff|feed_forward_size|mlp_dim": 32,
    r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth": 2,
    r"(num|n)_(attention_|key_value_|kv_)?heads?|.*coder_attention_heads|num_conv_pos_embedding_groups": 2,
    r"head_dim|d_kv|d_head|v_head_dim|.*_lora_rank|num_conv_pos_embeddings|index_head_dim|.*state_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|num_queries": 8,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"mm_tokens_per_image": 4,
    r"num_experts_per_tok|moe_topk|moe_k|index_n_heads": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(src_|tgt_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window|keep_window_size|index_topk|attention_chunk_size": WINDOW,
    r"max_position_embeddings|n_positions": 128,
    r"image_size|max_source_positions": IMAGE,
    r"patch_size": 8,
    r"image_token_(id|index)": IMAGE_TOKEN,
}
_LISTS = {"depths": 1, "hidden_sizes": 16, "conv_dim": 16, "tdnn_dim": 16}
_FIXED = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "use_cache": False}


def _shrunk(config):
    """The settings that make a configuration tiny, and free of dropout and other noise."""
    changes = {}
    for name, value in config.to_dict().items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(inner := vars(config).get(name), transformers.PretrainedConfig):
            changes[name] = _rebuilt(inner).to_dict()
        elif name in _FIXED:
            changes[name] = _FIXED[name]
        elif name == "head_dim" and hasattr(config, "qk_rope_head_dim"):
            continue  # It is derived from that.
        elif size and type(value) is int and (value > size or "token_i" in name):
            changes[name] = size
        elif name in _LISTS and isinstance(value, list | tuple) and all(type(each) is int for each in value):
            changes[name] = [_LISTS[name]] * len(value)
        elif isinstance(value, float) and re.search("drop|jitter|mask_.*_prob", name):
            changes[name] = 0.0
    return changes


def _rebuilt(config, **changes):
    return type(config)(**{**_shrunk(config), **changes})


def tiny_model(head, model_type):
    config = _rebuilt(transformers.AutoConfig.for_model(model_type), num_labels=CLASSES)
    if head == "Seq2SeqLM" and not hasattr(config, "decoder_start_token_id"):
        config.decoder_start_token_id = _FIXED["decoder_start_token_id"]
    if head == "MaskedImageModeling":
        config.encoder_stride = config.patch_size
    auto = getattr(transformers, f"AutoModelFor{head}")
    with torch.device("meta"):
        if sum(weight.numel() for weight in auto.from_config(config).parameters()) > _MOST_WEIGHTS:
            raise ValueError("The configuration did not shrink.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config).float()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def _tokens(*shape):
    return torch.randint(3, IMAGE_TOKEN - 3, shape)


def _text(length, *choices):
    ids = _tokens(*choices, length)
    ids[..., -1] = _FIXED["eos_token_id"]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _labelled_text(length, labels=None):
    """Of a longer text, a larger share has labels."""
    text = _text(length)
    labels = text["input_ids"] if labels is None else labels
    return {**text, "labels": labels.masked_fill(torch.arange(length) < 5, -100)}


def _class(*shape):
    return torch.randint(CLASSES, shape)


def _image(model):
    config = getattr(model.config, "vision_config", model.config)
    return {"pixel_values": torch.randn(getattr(config, "num_channels", 3), IMAGE, IMAGE)}


def _patches(model, length):
    count = (IMAGE // model.config.patch_size) ** 2
    return {**_image(model), "bool_masked_pos": torch.randperm(count) <= length // 4}


def _boxes(model, length):
    count = 1 + length // 10
    return {**_image(model), "labels": {"class_labels": _class(count), "boxes": 0.2 + torch.rand(count, 4) / 4}}


def _sound(model, length):
    config = model.config
    if "input_values" in inspect.signature(model.forward).parameters:
        return {"input_values": torch.randn(length * 160), "attention_mask": torch.ones(length * 160).long()}
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {"input_features": torch.randn(config.num_mel_bins, 2 * config.max_source_positions)}
    inner = getattr(config, "encoder_config", config)
    names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    features = next(getattr(inner, name) for name in names if hasattr(inner, name))
    return {"input_features": torch.randn(length * 4, features), "attention_mask": torch.ones(length * 4).long()}


def _image_and_text(model, length):
    image, example = _image(model), _labelled_text(length)
    if getattr(model.config, "image_token_id", None) == IMAGE_TOKEN:
        with torch.no_grad():
            features = model.get_image_features(image["pixel_values"][None])
        features = getattr(features, "pooler_output", features)[0]
        start = torch.full((features.numel() // features.shape[-1],), IMAGE_TOKEN)
        starts = {"input_ids": start, "attention_mask": torch.ones_like(start), "labels": torch.full_like(start, -100)}
        example = {name: torch.cat([starts[name], values]) for name, values in example.items()}
    return {**example, **image}


#: For each head: its field, the name of its mapping in transformers, and a function of a model and a length.
HEADS = {
    "CausalLM": ("text", "CAUSAL_LM", lambda m, n: _labelled_text(n)),
    "MaskedLM": ("text", "MASKED_LM", lambda m, n: _labelled_text(n)),
    "Seq2SeqLM": ("text", "SEQ_TO_SEQ_CAUSAL_LM", lambda m, n: {**_text(n), "labels": _tokens(n // 2)}),
    "SequenceClassification": ("text", "SEQUENCE_CLASSIFICATION", lambda m, n: {**_text(n), "labels": _class()}),
    "TokenClassification": ("text", "TOKEN_CLASSIFICATION", lambda m, n: _labelled_text(n, _class(n))),
    "QuestionAnswering": (
        "text",
        "QUESTION_ANSWERING",
        lambda m, n: {**_text(n), "start_positions": _class(), "end_positions": 3 + _class()},
    ),
    "MultipleChoice": ("text", "MULTIPLE_CHOICE", lambda m, n: {**_text(n, CLASSES), "labels": _class()}),
    "ImageClassification": ("vision", "IMAGE_CLASSIFICATION", lambda m, n: {**_image(m), "labels": _class()}),
    "MaskedImageModeling": ("vision", "MASKED_IMAGE_MODELING", _patches),
    "SemanticSegmentation": (
        "vision",
        "SEMANTIC_SEGMENTATION",
        lambda m, n: {**_image(m), "labels": _class(IMAGE, IMAGE).masked_fill(torch.arange(IMAGE) > n // 2, 255)},
    ),
    "ObjectDetection": ("vision", "OBJECT_DETECTION", _boxes),
    "AudioClassification": ("audio", "AUDIO_CLASSIFICATION", lambda m, n: {**_sound(m, n), "labels": _class()}),
    "CTC": ("audio", "CTC", lambda m, n: {**_sound(m, n), "labels": torch.randint(3, 20, (1 + n // 16,))}),
    "SpeechSeq2Seq": ("audio", "SPEECH_SEQ_2_SEQ", lambda m, n: {**_sound(m, n), "labels": _tokens(n // 2)}),
    "ImageTextToText": ("multimodal", "IMAGE_TEXT_TO_TEXT", _image_and_text),
    "ZeroShotImageClassification": (
        "multimodal",
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        lambda m, n: {**_text(n), **_image(m), "return_loss": True},
    ),
}


def model_types(head):
    return sorted(getattr(modeling_auto, f"MODEL_FOR_{HEADS[head][1]}_MAPPING_NAMES"))


def examples(head, model, lengths):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return [HEADS[head][2](model, length) for length in lengths]


def collate(examples):
    """Pads every dimension on the right. A dictionary stays one for each example, and a flag one for the batch."""

    def column(name, values):
        if not isinstance(values[0], torch.Tensor):
            return values if isinstance(values[0], dict) else values[0]
        shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
        padded = values[0].new_full((len(values), *shape), -100 if name == "labels" else 0)
        for index, value in enumerate(values):
            padded[(index, *map(slice, value.shape))] = value
        return padded

    return {name: column(name, [example[name] for example in examples]) for name in examples[0]}
