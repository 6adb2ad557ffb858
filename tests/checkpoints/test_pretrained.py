"""`load_model` gives what `from_pretrained` does. `tests/distributed/loading.py` shards it."""

import pytest
import torch
import transformers

import anychip
from anychip.checkpoints.pretrained import load_deferred
from anychip.layout.deferred import is_unread
from support.tasks import CAUSAL, CLASSIFY, MASKED, TRANSLATE


def from_pretrained_deferred(model_class, folder, **keywords):
    return load_deferred(model_class.from_pretrained, folder, **keywords)


def assert_same_model(found, expected):
    for tensors in ("named_parameters", "named_buffers"):
        torch.testing.assert_close(dict(getattr(found, tensors)()), dict(getattr(expected, tensors)()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "family"), [(CAUSAL, "gpt2"), (CAUSAL, "llama"), (CAUSAL, "mixtral"), (MASKED, "bert"), (TRANSLATE, "t5")]
)
@pytest.mark.parametrize("dtype", ["auto", torch.float16])
def test_no_matrix_is_read_and_all_are_those_of_from_pretrained(task, family, dtype, tmp_path):
    model = task.model(family).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    found = from_pretrained_deferred(type(model), tmp_path, dtype=dtype)
    assert all(is_unread(weight) for weight in found.parameters() if weight.ndim > 1)
    assert_same_model(found, type(model).from_pretrained(tmp_path, dtype=dtype))


def test_an_older_file_and_a_new_head(tmp_path):
    model = MASKED.model("bert")
    model.config.save_pretrained(tmp_path)
    older_names = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): t for name, t in model.state_dict().items()}
    torch.save(older_names, tmp_path / "pytorch_model.bin")
    head, keywords = transformers.AutoModelForSequenceClassification, {"num_labels": 5, "dtype": torch.bfloat16}
    torch.manual_seed(0)
    found, report = from_pretrained_deferred(head, tmp_path, output_loading_info=True, **keywords)
    assert "classifier.weight" in report["missing_keys"]
    assert all(map(is_unread, found.bert.encoder.parameters()))
    torch.manual_seed(0)
    assert_same_model(found, head.from_pretrained(tmp_path, **keywords))


def test_an_unread_model_generates_and_is_saved_over_its_own_files(tmp_path):
    expected = CAUSAL.model("gpt2").eval()
    expected.save_pretrained(tmp_path)
    from_pretrained_deferred(type(expected), tmp_path).save_pretrained(tmp_path)
    found, prompt = from_pretrained_deferred(type(expected), tmp_path), torch.tensor([[5, 6]])
    assert torch.equal(found.generate(prompt, max_new_tokens=3), expected.generate(prompt, max_new_tokens=3))
    assert_same_model(found, expected)


def test_one_process_gets_an_ordinary_model(tmp_path):
    expected = CLASSIFY.model("bert")
    expected.save_pretrained(tmp_path)
    found = anychip.load_model(transformers.AutoModelForSequenceClassification, tmp_path)
    assert {type(weight) for weight in found.parameters()} == {torch.nn.Parameter}
    assert_same_model(found, expected)
    with pytest.raises(anychip.SettingError, match="the class and then the name"):
        anychip.load_model(str(tmp_path), transformers.AutoModel)


def test_a_truncated_file_fails_at_once(tmp_path):
    CLASSIFY.model("bert").save_pretrained(tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-8])
    with pytest.raises(Exception, match="not fully covered"):
        from_pretrained_deferred(transformers.AutoModel, tmp_path)
