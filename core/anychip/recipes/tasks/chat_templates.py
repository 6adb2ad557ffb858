"""The chat templates that come with anychip, and the choice of one for a tokenizer."""

from pathlib import Path

from anychip.errors import SettingError, warn
from anychip.recipes.decoding import find_encoding, open_text
from anychip.recipes.models import Tokenizer

PLAIN = (
    "{{ bos_token or '' }}{% if tools %}tools:\n{{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message['role'] }}:\n{{ message['content'] }}"
    "{{ message['tool_calls'] | tojson if message['tool_calls'] else '' }}"
    "{{ (eos_token or '') if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '\\n' }}{% endif %}"
)
# An answer must end in the token at which generation stops, which ChatML's own is only for some tokenizers.
CHATML = """\
{%- set system = messages[0]['content'] if messages[0]['role'] == 'system' else '' %}
{%- if system or tools %}
    {{- '<|im_start|>system\\n' + system }}
    {%- if tools %}
        {{- ('\\n\\n' if system else '') + 'You may call these tools:\\n<tools>\\n' }}
        {%- for tool in tools %}
            {{- tool.get('function', tool) | tojson + '\\n' }}
        {%- endfor %}
        {{- '</tools>' }}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages if not (message is sameas messages[0] and message['role'] == 'system') %}
    {{- '<|im_start|>' + message['role'] + '\\n' + (message['content'] or '') }}
    {%- for call in message['tool_calls'] or [] %}
        {%- set function = call.get('function', call) %}
        {{- '\\n' if message['content'] or not loop.first else '' }}
        {{- '<tool_call>' + {'name': function['name'], 'arguments': function.get('arguments', {})} | tojson }}
        {{- '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>' }}
    {{- eos_token if message['role'] == 'assistant' and eos_token and eos_token != '<|im_end|>' else '' }}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}
"""
_BUILT_IN = {"plain": PLAIN, "chatml": CHATML}


def set_chat_template(tokenizer: Tokenizer, asked: str | None) -> None:
    """Give the tokenizer the template that is asked for, or a plain one if it has none."""
    if asked is None:
        if not tokenizer.chat_template:
            warn("The tokenizer has no chat template, so it gets a plain one.")
            tokenizer.chat_template = PLAIN
    elif (path := Path(asked)).is_file():
        with open_text(path, find_encoding(path)) as file:
            tokenizer.chat_template = file.read()
    elif path.name.lower() in _BUILT_IN and (asked == path.name or path.is_dir()):
        tokenizer.chat_template = _BUILT_IN[path.name.lower()]
    else:
        raise SettingError(f"--chat-template {asked} is no file. Give a Jinja file, or {' or '.join(_BUILT_IN)}.")
