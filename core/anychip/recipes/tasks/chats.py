"""Turns chats into a language model's tokens through its template, and marks the assistant's for it to predict."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from anychip.batching.tensors import IGNORED
from anychip.errors import DataError, SettingError, describe
from anychip.recipes.data.cache import Batch, TableFacts
from anychip.recipes.models import Tokenizer
from anychip.recipes.tasks.sequences import Labelled

Message = dict[str, Any]
#: The start and the end of some characters in a text.
Span = tuple[int, int]

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"}
_OTHER_TEMPLATE = "Give --chat-template chatml, or a Jinja file"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    #: `None` where tools are not read at all.
    tools: list[dict[str, Any]] | None = None
    #: So many messages are the prompt, and have no loss even where the assistant speaks.
    prompt_length: int = 0


def chats_in(batch: Batch) -> Iterator[Chat]:
    """Make a chat of each example: of its messages, its prompt and completion, or its instruction and output."""
    for values in zip(*batch.values(), strict=True):
        example = dict(zip(batch, values, strict=True))
        tools = json.loads(example["tools"] or "[]") if "tools" in example else None
        if "messages" in example:
            yield Chat(json.loads(example["messages"]), tools)
        elif "prompt" in example:
            prompt = json.loads(example["prompt"])
            yield Chat(prompt + json.loads(example["completion"]), tools, len(prompt))
        else:
            request = "\n\n".join(filter(None, (example["instruction"], example["input"])))
            turns = {"system": example["system"], "user": request, "assistant": example["output"]}
            yield Chat([{"role": role, "content": content} for role, content in turns.items() if content])


def encode_chats(tokenizer: Tokenizer, chats: list[Chat], limit: int, facts: TableFacts) -> Iterator[Labelled]:
    if not tokenizer.is_fast:
        raise SettingError("Chat messages need a fast tokenizer, which knows each token's place. Give --tokenizer.")
    rendered = [_Rendering.of(tokenizer, chat) for chat in chats]
    facts["unseen_tools"] = facts.get("unseen_tools", 0) + sum(each.omits_tools() for each in rendered)
    if odd := {message["role"] for chat in chats for message in chat.messages} - _USUAL_ROLES:
        facts["odd_role"] = min(odd)
    texts = [each.text for each in rendered]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ending = _ending(tokenizer)
    for ids, places, each in zip(encoded["input_ids"], encoded["offset_mapping"], rendered, strict=True):
        facts["cut"] += len(ids) > limit
        answers = each.answers(ending)
        counted = (any(start < last and first < end for start, end in answers) for first, last in places)
        yield ids[:limit], [token if counts else IGNORED for token, counts in zip(ids[:limit], counted, strict=False)]


def _ending(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Match the special token that ends a turn, if one follows. Many templates use another than the end token."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    tokens = sorted(filter(None, {*special, tokenizer.eos_token}), key=len, reverse=True)
    return re.compile(rf"\s*({'|'.join(map(re.escape, tokens))})" if tokens else "")


def _function(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def _with_usual_calls(message: Message, tools: list[dict[str, Any]]) -> Message:
    """Give each call its arguments as an object, which transformers' templates expect, and without a table's gaps."""
    if not message.get("tool_calls"):  # Some templates take an empty list for a call.
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = json.loads(json.dumps(message["tool_calls"]))
    for function in map(_function, calls):
        if isinstance(arguments := function.get("arguments"), str):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        if isinstance(arguments, dict):
            tool = next((tool for tool in map(_function, tools) if tool.get("name") == function.get("name")), None)
            kept = (key for key in arguments if arguments[key] is not None or tool is None or _may_be_null(tool, key))
            function["arguments"] = {key: arguments[key] for key in kept}
    return {**message, "tool_calls": calls}


def _may_be_null(tool: dict[str, Any], argument: str) -> bool:
    schema = tool.get("parameters")
    properties = schema.get("properties", schema) if isinstance(schema, dict) else {}
    return isinstance(properties, dict) and "null" in json.dumps(properties.get(argument, ""))


class _Rendering:
    """A chat as its template writes it."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self.text = self._text_of(chat.messages)

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: Chat) -> "_Rendering":
        if chat.tools is not None:
            usual = [_with_usual_calls(message, chat.tools) for message in chat.messages]
            with suppress(DataError):  # A few templates want the arguments as the JSON text that OpenAI's format has.
                return cls(tokenizer, replace(chat, messages=usual))
        return cls(tokenizer, chat)

    def _text_of(self, messages: list[Message], *, prompting: bool = False) -> str:
        tools: Any = self._chat.tools or None
        try:
            apply = self._tokenizer.apply_chat_template
            return str(apply(messages, tools=tools, tokenize=False, add_generation_prompt=prompting))
        except Exception as error:  # A template raises what it likes.
            raise DataError(
                f"The chat template refuses the chat that starts {self._start()} ({describe(error)}). "
                "Correct that chat, or give --chat-template."
            ) from error

    def _start(self) -> str:
        messages = self._chat.messages
        return repr(next((each for each in messages if each["role"] != "system"), messages[0])["content"][:60])

    def omits_tools(self) -> bool:
        """Tell whether the template adds nothing for the tools, and no system message names them either."""
        if not self._chat.tools or self.text != _Rendering(self._tokenizer, replace(self._chat, tools=None)).text:
            return False
        told = " ".join(message["content"] for message in self._chat.messages if message["role"] == "system")
        return not all(str(_function(tool).get("name")) in told for tool in self._chat.tools)

    def answers(self, ending: re.Pattern[str]) -> list[Span]:
        """Find where the assistant speaks, each time up to the end of its turn."""
        spans, reached = [], 0
        for turn, message in enumerate(self._chat.messages):
            content = message["content"].strip()
            found = self.text.find(content, reached)
            span = (found, found + len(content)) if found >= 0 else None
            if message["role"] == "assistant":
                span = self._answer(turn, span, reached, ending)
                spans += [span] if turn >= self._chat.prompt_length else []
            reached = span[1] if span else reached
        return spans

    def _answer(self, turn: int, content: Span | None, reached: int, ending: re.Pattern[str]) -> Span:
        messages, text = self._chat.messages, self.text
        through = self._text_of(messages[: turn + 1])
        if content is None and not messages[turn].get("tool_calls") and self._ignores_content(turn, through):
            raise DataError(
                f"The chat template leaves out the answer {messages[turn]['content'][:60]!r}. {_OTHER_TEMPLATE}."
            )
        calls = self._calls(turn, through) if self._chat.tools is not None and "tool_calls" in messages[turn] else ""
        before = self._text_of(messages[:turn], prompting=True) if turn else None
        if before is not None and through.startswith(before) and text.startswith(through):
            return len(before), len(through.rstrip())
        # Such a template writes earlier turns in another way than the last.
        if content is None or (start := text.find(calls, reached)) < 0:
            answer = messages[turn]["content"].strip() or calls
            raise DataError(f"The chat template rewrites the answer {answer[:60]!r}. {_OTHER_TEMPLATE}.")
        content = self._place_of_content(turn) or content
        if calls:
            return min(content[0], start) if content[0] < content[1] else start, start + len(calls)
        end = ending.match(text, content[1])
        return content[0], end.end() if end else content[1]

    def _place_of_content(self, turn: int) -> Span | None:
        """Find a turn's text by changing its start. A search could find a short one in the template's own words."""
        messages = list(self._chat.messages)
        if not (content := messages[turn]["content"].strip()):
            return None
        messages[turn] = {**messages[turn], "content": ("!" if content[0] == "?" else "?") + content}
        start = self.text.find(content, len(commonprefix([self.text, self._text_of(messages)])))  # noqa: RUF071
        return (start, start + len(content)) if start >= 0 else None

    def _ignores_content(self, turn: int, through: str) -> bool:
        *earlier, message = self._chat.messages[: turn + 1]
        return through == self._text_of([*earlier, {**message, "content": f"{message['content']}?"}])

    def _calls(self, turn: int, through: str) -> str:
        """Return the text from a turn's tool calls to its end, or refuse a template that leaves them out."""
        *earlier, message = self._chat.messages[: turn + 1]
        if not message["tool_calls"]:
            return ""
        silent = self._text_of([*earlier, {key: value for key, value in message.items() if key != "tool_calls"}])
        if silent == through:
            raise DataError(
                f"The chat template leaves out tool calls, such as that in the chat that starts {self._start()}, so "
                f"the model would learn to say nothing there. {_OTHER_TEMPLATE} that writes them, or --no-tools."
            )
        return through[len(commonprefix([silent, through])) :].rstrip()  # noqa: RUF071
