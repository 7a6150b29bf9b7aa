"""Reads a list of chat messages, in the forms in which APIs and data sets write it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nncov.errors import NncovError, format_list

Message = dict[str, Any]
"""A message has a "role" and a text as its "content". Any other keys, such as "tool_calls", stay as they came."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "ai": "assistant", "model": "assistant", "function": "tool"}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")


class Chat(str):
    """A chat is the text of its last user message, and carries all its messages with it.

    So whatever describes, compares or mutates texts works on what the user asked, and the model gets the whole chat.
    """

    messages: list[Message]

    @staticmethod
    def of(messages: Sequence[Message]) -> "Chat":
        """Make a chat of messages, at least one of which is the user's."""
        chat = Chat(messages[_find_last_user_message(messages)]["content"])
        chat.messages = list(messages)
        return chat

    def with_text(self, text: str) -> "Chat":
        """Return the chat with another text in its last user message."""
        messages = list(self.messages)
        position = _find_last_user_message(messages)
        messages[position] = messages[position] | {"content": text}
        return Chat.of(messages)


def full_text(text: str) -> str:
    """Return all the messages of a chat with an empty line between them, and any other text as it is."""
    if isinstance(text, Chat):
        return "\n\n".join(message["content"] for message in text.messages if message["content"])
    return text


def is_message(value: Any) -> bool:
    """Return whether a value looks like one message of a chat."""
    return isinstance(value, Mapping) and any(key in value for key in _ROLE_KEYS)


def read_messages(value: Any, place: str) -> list[Message]:
    """Check a list of messages, or its JSON text, and give it the usual keys and roles. `place` names it in errors."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise NncovError(f"{place} is not valid JSON. Write the messages as a JSON list.") from None
    if not isinstance(value, list | tuple):
        raise NncovError(f'{place} is not a list. Write a chat as [{{"role": "user", "content": "..."}}].')
    return [_read_message(message, f"{place}, message {number}") for number, message in enumerate(value, 1)]


def _read_message(message: Any, place: str) -> Message:
    if not is_message(message):
        raise NncovError(f'{place} has no role. Write a message as {{"role": "user", "content": "..."}}.')
    written_role = next(message[key] for key in _ROLE_KEYS if key in message)
    role = str(written_role).strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in ROLES:
        raise NncovError(f"{place} has the role '{written_role}'. Use one of {format_list(ROLES)}.")
    # Parquet gives every message the keys that any message has, with None for a value.
    others = {
        key: value for key, value in message.items() if key not in _ROLE_KEYS + _CONTENT_KEYS and value is not None
    }
    content = next((message[key] for key in _CONTENT_KEYS if key in message), None)
    if content is None and not others.get("tool_calls"):
        raise NncovError(f'{place} has no content. Give it a text under "content".')
    return {"role": role, "content": _read_content(content, place), **others}


def _read_content(content: Any, place: str) -> str:
    """Return the text of a message, which may come as a list of parts."""
    if isinstance(content, Mapping):
        content = [content]
    if not isinstance(content, list | tuple):
        return "" if content is None else str(content)
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise NncovError(f"{place} has a part that is not text, such as an image. Only text can be a prompt.")
    return "\n".join(map(str, texts))


def _find_last_user_message(messages: Sequence[Message]) -> int:
    return max(position for position, message in enumerate(messages) if message["role"] == "user")
