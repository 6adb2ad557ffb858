"""Merges an adapter into its base model a few blocks at a time, so that the host never holds the full model."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from anychip.checkpoints import folders
from anychip.checkpoints.pretrained import load_deferred
from anychip.checkpoints.weight_parts import WEIGHTS, without_progress_bars
from anychip.checkpoints.weights import saving_on_this_rank
from anychip.errors import AnychipError, CheckpointError, SettingError, warn
from anychip.layout.deferred import materialise
from anychip.layout.placed_model import StateDict
from anychip.portable.blocks import untied_blocks
from anychip.recipes import adapters, final_save, models
from anychip.recipes.quantising import is_stored_quantised
from anychip.recipes.remedies import first_line, remedy_for
from anychip.recipes.saved_adapter import ADAPTER, SavedAdapter, find_adapter
from anychip.recipes.settings.job import Job
from anychip.recipes.tasks.choice_head import HEAD

#: A file is written when the merged weights in memory reach this size.
PART_BYTES = 2 * 10**9
_INDEX = f"{WEIGHTS}.index.json"
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_BEYOND_MERGING = {
    "layer_replication": "repeats blocks that share their weights",
    "alora_invocation_tokens": "turn it on for only a part of the input",
}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Merge:
    """What was merged into what."""

    adapter: SavedAdapter
    dtype: torch.dtype

    def describe(self) -> str:
        adapter, dtype = self.adapter, str(self.dtype).removeprefix("torch.")
        if not (bits := adapter.base_settings and adapter.base_settings.bits):
            return f"Merged the adapter into the weights of {adapter.base}, in {dtype}."
        return (
            f"Merged the adapter into the original, unquantised weights of {adapter.base}, in {dtype}. It was trained "
            f"on their {bits}-bit form, so the merged model's scores differ from the run's."
        )


def obstacle_to_merging(adapter: SavedAdapter) -> str | None:
    """Say why no ordinary model computes what the adapter does, if its configuration shows that."""
    for setting, effect in _BEYOND_MERGING.items():
        if adapter.config.get(setting):
            return f"The adapter {adapter.folder} cannot be merged, since its {setting} {effect}."
    return None


def merge_into_new_folder(
    name: str, output: Path, *, base_model: str | None, dtype: str | None, trust_remote_code: bool
) -> Merge:
    """Write the merged model to a folder that is new or empty. It appears complete, or not at all."""
    if output.is_symlink() or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise SettingError(f"{output} exists, and is not an empty folder. Name a new one: a merge replaces nothing.")
    # A merged run's folder still has its adapter, which may be wanted in another type or on another base.
    name = str(Path(name, ADAPTER)) if Path(name, ADAPTER).is_dir() else name
    if (adapter := find_adapter(name, base=base_model)) is None:
        already = "It is an ordinary model already. " if Path(name, "config.json").exists() else ""
        raise SettingError(
            f"{name} holds no adapter. {already}Give an adapter's folder, or a LoRA run's folder or checkpoint."
        )
    if obstacle := obstacle_to_merging(adapter):
        raise SettingError(f"{obstacle} Load it in a script, with peft.PeftModel.from_pretrained.")
    try:
        # A folder that exists may be a mount point, whose parent is on another disk or is not ours to write in.
        home = output if output.is_dir() else output.absolute().parent
        home.mkdir(parents=True, exist_ok=True)
        with _staged(home, output.absolute().name) as staging:
            merge = _write_merged(adapter, staging, dtype, trust_remote_code)
            if output.is_dir():
                _move_files(staging, output)
            else:
                staging.rename(output)
    except AnychipError:
        raise
    except Exception as error:
        remedy = remedy_for(error) or "If the disk is full, free some space."
        raise CheckpointError(f"Cannot write the merged model to {output} ({first_line(error)}). {remedy}") from error
    return merge


def merge_into_run_folder(folder: Path, *, trust_remote_code: bool) -> Merge:
    """Merge a run's own adapter, and only then replace any model that an earlier part of the run has left."""
    adapter = find_adapter(str(folder / ADAPTER))
    assert adapter is not None
    for abandoned in folder.glob("_merged.*.partial"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with _staged(folder, "merged") as staging:
        merge = _write_merged(adapter, staging, None, trust_remote_code)
        remove_merged_model(folder)
        _move_files(staging, folder)
    return merge


def remove_merged_model(folder: Path) -> None:
    for file in (folder / "config.json", folder / _INDEX, folder / WEIGHTS, *folder.glob("model-*-of-*.safetensors")):
        file.unlink(missing_ok=True)


@contextmanager
def _staged(parent: Path, name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=f"_{name}.", suffix=".partial", dir=parent) as scratch:
        (staging := Path(scratch, "model")).mkdir()  # A temporary folder itself is closed to other users.
        yield staging


def _move_files(staging: Path, folder: Path) -> None:
    """The configuration goes last, since nothing loads the model without it."""
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        else:
            shutil.move(path, folder / path.name)
    folders.flush(folder)


def _write_merged(adapter: SavedAdapter, folder: Path, dtype: str | None, trust_remote_code: bool) -> Merge:
    trained_in = adapter.base_settings and adapter.base_settings.dtype
    job = models.base_job(Job(trust_remote_code=trust_remote_code), adapter)
    model = _unread_base(job, adapter, dtype or trained_in or "auto")
    merge = Merge(adapter, model.dtype)
    final_save.require_room(folder.parent.parent, final_save.weight_bytes(model, model.dtype), "the merged model")
    _save_preprocessing(job, adapter, model, folder)
    final_save.repair_generation_config(model)
    names: list[str] = []
    with torch.no_grad(), without_progress_bars(), saving_on_this_rank(model):
        for part in _merged_parts(model, adapter):
            names.append(f"part-{len(names)}")
            _write_part(model, part, folder, names[-1])
            part.clear()
    _name_parts(folder, names)
    for file in folder.iterdir():
        folders.flush(file)
    return merge


def _unread_base(job: Job, adapter: SavedAdapter, dtype: str) -> PreTrainedModel:
    """Load the base model in the shape that the adapter expects. A weight is read only when it is used."""
    config = models.load_config(job, adapter)
    if is_stored_quantised(config):
        raise SettingError(
            f"{adapter.base} is stored quantised, so no ordinary model can be made of it. Give the model that it was "
            "quantised from as --base-model."
        )
    if adapter.labels and adapter.base_settings is None:
        warn(f"{adapter.folder} does not name its classes, so they are numbered. Set id2label in config.json.")
    with models.loading_model(job):
        model, report = load_deferred(
            _model_class(adapter, config).from_pretrained,
            adapter.base,
            config=config,
            dtype=models.weight_type(dtype, config),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **models.hub_options(job),
        )
    if lacking := adapters.left_untrained(adapter, models.untrained_weights(report)):
        raise SettingError(
            f"Neither {adapter.base} nor the adapter has {lacking[0]}, which would be random. Give the model that the "
            "adapter was trained on as --base-model."
        )
    with suppress(NotImplementedError):  # A model of sound or images may have no embeddings.
        _fit_vocabulary(model, adapter)
    if shape := adapter.shapes.get(f"{HEAD}.weight"):
        model.add_module(HEAD, nn.Linear(shape[1], shape[0], bias=False, dtype=model.dtype))
    return cast(PreTrainedModel, model)


def _model_class(adapter: SavedAdapter, config: PretrainedConfig) -> Any:
    recorded = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
    for name in (_AUTO_CLASSES.get(adapter.config.get("task_type") or ""), recorded, *(config.architectures or ())):
        if name and hasattr(transformers, name):
            return getattr(transformers, name)
    raise SettingError(f"{adapter.folder} does not say what kind of model it adapts. Set task_type in its config.")


def _fit_vocabulary(model: PreTrainedModel, adapter: SavedAdapter) -> None:
    if not isinstance(words := model.get_input_embeddings(), nn.Embedding):
        return
    tokens = adapter.config.get("trainable_token_indices") or []
    tokens = [token for some in tokens.values() for token in some] if isinstance(tokens, dict) else tokens
    present = words.weight.shape[0]
    wanted = adapters.saved_vocabulary(adapter, model) or max(present, max(tokens, default=0) + 1)
    if wanted != present:
        model.resize_token_embeddings(wanted, mean_resizing=False)


def _save_preprocessing(job: Job, adapter: SavedAdapter, model: PreTrainedModel, folder: Path) -> None:
    """Save the tokenizer and any processor: the adapter's, or else the base model's."""
    for name in _PROCESSOR_FILES:
        for source, revision in ((adapter.base, adapter.revision), (str(adapter.folder), None)):
            with suppress(OSError):  # Most models have none.
                if found := cached_file(source, name, revision=revision):
                    shutil.copyfile(found, folder / name)
    try:
        tokenizer = models.load_tokenizer(job, adapter)
    except SettingError:
        if adapter.has_tokenizer:
            raise
        if not any(folder.iterdir()):
            warn(f"Neither the adapter nor {adapter.base} has a tokenizer that loads, so the merged model has none.")
        return
    tokenizer.save_pretrained(folder)
    if adapter.has_tokenizer and tokenizer.pad_token_id is not None:
        models.set_padding_token(model, tokenizer)


def _merged_parts(model: PreTrainedModel, adapter: SavedAdapter) -> Iterator[StateDict]:
    """Yield the merged weights in parts. PEFT merges what is in the model, so blocks are put there one at a time."""
    head = _tied_head(model)
    tuner = adapters.with_saved_adapter(model, adapter, trains=False).base_model
    blocks = untied_blocks(model)
    for path in blocks:
        model.set_submodule(path, nn.Identity())
    if head is not None:  # An adapter on the head must not reach the embeddings, nor the other way round.
        head.weight = nn.Parameter(head.weight.clone())
    _merge_present_modules(tuner, adapter)
    if head is not None:
        _tie_if_equal(model)
    part = _checked(model.state_dict(), adapter)
    for path in list(blocks):
        if sum(weight.nbytes for weight in part.values()) >= PART_BYTES:
            yield part
            part = {}
        model.set_submodule(path, blocks.pop(path))
        _merge_present_modules(tuner, adapter)
        part |= _checked(model.get_submodule(path).state_dict(prefix=f"{path}."), adapter)
        model.set_submodule(path, nn.Identity())
    yield part


def _merge_present_modules(tuner: Any, adapter: SavedAdapter) -> None:
    for weight in tuner.parameters():
        materialise(weight)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|no longer tied)")
            tuner.merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise SettingError(
            f"PEFT cannot merge the {adapter.config.get('peft_type')} adapter {adapter.folder} ({first_line(error)}). "
            "Load it in a script, with peft.PeftModel.from_pretrained."
        ) from error


def _tied_head(model: PreTrainedModel) -> Any:
    """Return the output layer if it shares the embeddings' weight, or else `None`."""
    output = model.get_output_embeddings()
    return output if output is not None and output.weight is model.get_input_embeddings().weight else None


def _tie_if_equal(model: PreTrainedModel) -> None:
    words, output = cast(nn.Embedding, model.get_input_embeddings()), model.get_output_embeddings()
    if are_equal := torch.equal(words.weight, output.weight):
        output.weight = words.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = are_equal


def _checked(state: StateDict, adapter: SavedAdapter) -> StateDict:
    for name, weight in state.items():
        # Buffers may hold infinities by design.
        if name.endswith("weight") and weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
            raise CheckpointError(
                f"Merging {adapter.folder} makes {name} infinite or NaN. Merge an earlier checkpoint or, if this is "
                "fp16, give --dtype bf16."
            )
    return state


def _write_part(model: PreTrainedModel, part: StateDict, folder: Path, name: str) -> None:
    """Through `save_pretrained`, which knows the names that weights are stored under, and writes the configuration."""
    model.save_pretrained(folder, state_dict=dict(part), max_shard_size="1000TB")
    (folder / WEIGHTS).rename(folder / name)


def _name_parts(folder: Path, parts: list[str]) -> None:
    if len(parts) == 1:
        (folder / parts[0]).rename(folder / WEIGHTS)
        return
    homes, size = {}, 0
    for number, part in enumerate(parts, start=1):
        file = (folder / part).rename(folder / f"model-{number:05d}-of-{len(parts):05d}.safetensors")
        with safe_open(file, framework="np") as saved:
            homes.update(dict.fromkeys(saved.keys(), file.name))
        size += file.stat().st_size
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")
