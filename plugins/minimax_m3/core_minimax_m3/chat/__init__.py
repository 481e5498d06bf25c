"""Declares MiniMax-M3's tool-call and reasoning formats, under SGLang's name for both."""

from core.api import ChatFormat

# The smallest template that writes both formats, for `core verify`. A checkpoint brings its own.
_TEMPLATE = """
{%- macro tag(name) %}]<]minimax[>[<{{ name }}>{% endmacro %}
{%- macro element(name, value) %}{{ tag(name) }}{{ body(value) }}{{ tag('/' ~ name) }}{% endmacro %}
{%- macro body(value) %}
    {%- if value is string %}{{ value }}
    {%- elif value is mapping %}
        {%- for key, each in value.items() if each is not none %}{{ element(key, each) }}{% endfor %}
    {%- elif value is iterable %}{% for each in value %}{{ element('item', each) }}{% endfor %}
    {%- elif value is not none %}{{ value | tojson }}
    {%- endif %}
{%- endmacro %}
{%- if tools %}]~b]developer{{ '\\n' ~ tools | tojson }}[e~[{% endif %}
{%- for message in messages %}]~b]{{ ('ai' if message.role == 'assistant' else message.role) ~ '\\n' }}
    {%- if message.reasoning_content %}<mm:think>{{ message.reasoning_content }}{% endif %}
    {%- if message.role == 'assistant' %}</mm:think>{% endif %}{{ message.content or '' }}
    {%- if message.tool_calls %}{{ tag('tool_call') ~ '\\n' }}
        {%- for call in message.tool_calls %}
            {{- tag('invoke name="' ~ call.function.name ~ '"') ~ body(dict(call.function.arguments)) }}
            {{- tag('/invoke') ~ '\\n' }}
        {%- endfor %}{{ tag('/tool_call') }}
    {%- endif %}[e~[
{%- endfor %}
{%- if add_generation_prompt %}]~b]ai
{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}
{%- endif %}"""

TOOL_CALLS = ChatFormat(name="minimax-m3", kind="tool_call", factory=f"{__name__}.calls:Calls", template=_TEMPLATE)
REASONING = ChatFormat(name="minimax-m3", kind="reasoning", factory=f"{__name__}.thinking:Thinking", template=_TEMPLATE)
