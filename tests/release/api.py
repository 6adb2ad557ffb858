"""Describes the public Python API, and compares it with a release's description.

A description maps each public object to its members, and each member to its signature, to "= " and its value, or to
"" where only its presence is promised.
"""

import dataclasses
import inspect
import pkgutil

import torch

import anychip
from anychip import errors, hookspecs
from release import runs
from release.signatures import breaking_changes, literal, signature_text

MODULES = ("anychip", "anychip.contracts", "anychip.portable", "anychip.testing")
#: Special methods that are part of a class's API.
_PROTOCOLS = ("__getitem__", "__iter__", "__len__")
#: The documented members of objects that users are handed, but whose classes they cannot import.
_HANDED_OUT = {
    "trainer.accelerator": """device distributed_type is_last_process is_local_main_process is_main_process
        local_main_process_first local_process_index main_process_first num_processes process_index use_distributed
        wait_for_everyone mixed_precision gradient_accumulation_steps sync_gradients optimizer_step_was_skipped state
        scaler even_batches dataloader_config parallelism_config gather gather_for_metrics reduce pad_across_processes
        split_between_processes print prepare prepare_model prepare_data_loader unwrap_model get_state_dict autocast
        free_memory clear end_training backward accumulate no_sync clip_grad_norm_ clip_grad_value_""",
    "a prepared loader": "set_epoch __len__ __iter__ dataset batch_size",
    "a listed backend": "name available reason priority distribution",
    "an active backend": "name device capabilities",
    "runtime.collectives": "rank size",
}
# What a description holds beside members.
CALL, BASES, ABSTRACT = "(call)", "(bases)", "(abstract methods)"


def handed_out():
    runtime = anychip.Runtime()
    return {
        "trainer.accelerator": runs.trainer(runs.llama()).accelerator,
        "a prepared loader": runtime.prepare(torch.utils.data.DataLoader(range(4))),
        "a listed backend": anychip.backends()[0],
        "an active backend": anychip.active_backend(),
        "runtime.collectives": runtime.collectives,
    }


def _public_paths():
    exported = [f"{module}.{name}" for module in MODULES for name in pkgutil.resolve_name(module).__all__]
    raised = [f"anychip.errors.{name}" for name in vars(errors) if name.endswith("Error")]
    return [*exported, *raised, "anychip.plan.Plan", "anychip.plan.Decision"]


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "anychip"


def _members(thing):
    if not isinstance(thing, type):
        return [CALL] if inspect.isfunction(thing) else []
    if issubclass(thing, BaseException):
        return [BASES]
    if thing is anychip.TrainingArguments:  # Most of its keywords and their order are transformers' own.
        return [BASES, "to_dict", "main_process_first", *inspect.get_annotations(thing).keys() - {"_given_runtime"}]
    names = {name for cls in filter(_is_ours, thing.__mro__) for name in vars(cls)}
    names |= {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    return [CALL, BASES, ABSTRACT, *(name for name in names if name[0] != "_" or name in _PROTOCOLS)]


def describe_member(thing, member):
    """Raises an `AttributeError` if there is no such member."""
    if member == CALL:
        return signature_text(thing)
    if member == BASES:
        public = {*anychip.__all__, *anychip.contracts.__all__}
        kept = [cls for cls in thing.__mro__[1:-1] if cls.__name__ in public or not _is_ours(cls)]
        return " ".join(sorted({cls.__name__ for cls in kept if cls.__module__.partition(".")[0] != "abc"}))
    if member == ABSTRACT:
        return " ".join(sorted(getattr(thing, "__abstractmethods__", ())))
    if member in getattr(thing, "__dataclass_fields__", ()) and not hasattr(thing, member):
        return ""
    value = getattr(thing, member)
    if inspect.isroutine(value):
        return signature_text(value)
    return f"= {literal(value)}" if isinstance(thing, type) and literal(value) != "..." else ""


def describe():
    members = {path: _members(pkgutil.resolve_name(path)) for path in _public_paths()}
    members |= {name: text.split() for name, text in _HANDED_OUT.items()}
    objects = handed_out()
    return {
        path: {member: describe_member(_find(path, objects), member) for member in sorted(names)}
        for path, names in members.items()
    }


def _find(path, objects):
    return objects[path] if path in objects else pkgutil.resolve_name(path)


def hooks():
    """List each hook and parameter. A plugin takes only the parameters that it names, so a hook may gain any."""
    specs = {name: spec for name, spec in vars(hookspecs).items() if name.startswith("anychip_")}
    return [*specs, *(f"{name}({each})" for name, spec in specs.items() for each in inspect.signature(spec).parameters)]


def _member_changes(member, released, current):
    if member == BASES:
        return [f"{name} is gone" for name in released.split() if name not in current.split()]
    if member == ABSTRACT:
        return [f"{name} is new and required" for name in current.split() if name not in released.split()]
    if released.startswith("(") and current.startswith("("):
        return breaking_changes(released, current)
    return [] if released in ("", current) else [f"was {released!r}, and is {current!r}"]


def broken_promises(description, objects):
    """List what today's code lacks of a description. `objects` has those that cannot be imported by their name."""
    found = []
    for path, members in description.items():
        try:
            thing = _find(path, objects)
        except (AttributeError, ImportError):
            found.append(f"{path} is gone")
            continue
        for member, released in members.items():
            try:
                changes = _member_changes(member, released, describe_member(thing, member))
            except AttributeError:
                changes = ["it is gone"]
            found += [f"{path} {member}: {change}" for change in changes]
    return found
