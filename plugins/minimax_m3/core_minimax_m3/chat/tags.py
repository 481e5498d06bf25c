"""The tags of MiniMax-M3's tool calls. Each follows a token that ordinary text never has, so values need no escapes."""

NAMESPACE = "]<]minimax[>["
ITEM = "item"
"""The name of an array's elements."""


def tag(name: str) -> str:
    """Return the tag that opens the element `name`, or closes it if the name starts with a slash."""
    return f"{NAMESPACE}<{name}>"


def invoke(function: str) -> str:
    """Return the tag that opens a call."""
    return tag(f'invoke name="{function}"')
