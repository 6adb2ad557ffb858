"""Decides which columns a language model learns from: those that are named, or else those that the data has."""

from dataclasses import dataclass

from anychip.errors import SettingError, warn
from anychip.recipes.data.cells import Column, is_blank, simplified
from anychip.recipes.data.splits import first_row
from anychip.recipes.settings.job import Job

_OF_CHATS = ("messages", "conversations")
_USUAL = ("text", *_OF_CHATS, "prompt", "completion", "instruction", "output")
#: Columns that hold a part of the conversation, and where that part belongs if the column is not read.
_CONTEXT = {
    "tools": "Give the rows as chats in a column `messages`, or give --no-tools.",
    "system": "Put it in the prompt, or in a chat's first message with the role system.",
    "history": "Give all the turns as a chat in a column `messages`.",
}
_NAME_THEM = (
    "Name yours with --text-column, --messages-column, --prompt-column and --completion-column, or "
    "--instruction-column and --output-column."
)


@dataclass(frozen=True)
class ExampleKind:
    #: In words for the plan.
    description: str
    columns: dict[str, Column]
    uses_chat_template: bool = False


def choose_columns(job: Job) -> ExampleKind:
    kind = _named_kind(job) or _kind_of_first_row(job)
    if job.chat_template and not kind.uses_chat_template:
        raise SettingError(
            f"--chat-template is for messages or instructions, and the data is read as {kind.description}. "
            "Drop it, or give --messages-column."
        )
    if job.tools_column and "tools" not in kind.columns:
        raise SettingError(f"--tools-column is for messages, and the data is read as {kind.description}. Drop it.")
    is_pair = "prompt" in kind.columns and not kind.uses_chat_template
    if job.separator and not is_pair:
        raise SettingError("--separator follows a prompt that is plain text. Give such a --prompt-column.")
    if job.has_choice_head and not is_pair:
        raise SettingError("A choice head chooses among plain texts, and the prompts are messages. Drop it.")
    if "text" not in kind.columns:
        _warn_of_unread_context(job, kind)
    return kind


def _warn_of_unread_context(job: Job, kind: ExampleKind) -> None:
    names = [column.name for column in kind.columns.values()]
    settled = {*map(simplified, names), *kind.columns, *(() if job.tools else ["tools"])}
    row = first_row(job, [*names, *(name for name in _CONTEXT if name not in settled)])
    for name, remedy in _CONTEXT.items():
        if name not in settled and not is_blank(row.get(name)) and row[name] not in ([], "[]"):
            warn(f"The data is read as {kind.description}, so the model never sees the column {name!r}. {remedy}")


def _named_kind(job: Job) -> ExampleKind | None:
    if job.prompt_column and job.completion_column:
        names = (job.prompt_column, job.completion_column)
        return _pairs(job, *names, first_row(job, names))
    if job.messages_column:
        return _chats(job, job.messages_column)
    if job.has_instructions:
        return _instructions(job)
    return _text(job) if job.text_column != "text" else None


def _kind_of_first_row(job: Job) -> ExampleKind:
    row = first_row(job, _USUAL)
    if "text" not in row:
        if name := next((name for name in _OF_CHATS if name in row), None):
            return _chats(job, name)
        if {"prompt", "completion"} <= row.keys():
            return _pairs(job, "prompt", "completion", row)
        if {"instruction", "output"} <= row.keys():
            return _instructions(job)
    return _text(job)


def _text(job: Job) -> ExampleKind:
    return ExampleKind("plain text", {"text": Column(job.text_column, remedy=_NAME_THEM)})


def _tools(job: Job) -> dict[str, Column]:
    return {"tools": Column(job.tools_column or "tools", "tools", is_optional=True)} if job.tools else {}


def _chats(job: Job, name: str) -> ExampleKind:
    return ExampleKind("chats", {"messages": Column(name, "messages"), **_tools(job)}, uses_chat_template=True)


def _pairs(job: Job, prompt: str, completion: str, row: dict[str, object]) -> ExampleKind:
    if isinstance(row.get(prompt), list) or isinstance(row.get(completion), list):
        columns = {"prompt": Column(prompt, "prompt"), "completion": Column(completion, "completion"), **_tools(job)}
        return ExampleKind("prompts and completions that are messages", columns, uses_chat_template=True)
    columns = {"prompt": Column(prompt), "completion": Column(completion)}
    for number, name in enumerate(job.distractor_columns or (), start=1):
        columns[f"distractor {number}"] = Column(name, "texts")
    return ExampleKind("prompts and completions", columns)


def _instructions(job: Job) -> ExampleKind:
    columns = {
        "instruction": Column(job.instruction_column or "instruction"),
        "output": Column(job.output_column or "output"),
        "input": Column(job.input_column or "input", is_optional=True),
        "system": Column("system", is_optional=True),
    }
    return ExampleKind("instructions, each a chat of one turn", columns, uses_chat_template=True)
