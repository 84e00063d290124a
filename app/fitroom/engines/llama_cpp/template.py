"""Corrects chat templates that reject what coding agents send.

Agents use the `developer` role, and add system messages in the middle of a conversation. Such a
message is rendered where it stands: moving it to the top would make the engine read the whole
conversation again.
"""

import hashlib
import re
from pathlib import Path

from fitroom.storage.files import write_atomically

_SYSTEM_TURN = r"'<|im_start|>system\n' + content + '<|im_end|>\n'"
_LATE_SYSTEM_TURN = (
    "{%- if loop.index0 >= num_sys and message.role in ['system', 'developer'] %}"
    "{%- set content = render_content(message.content, false) | trim %}"
    f"{{{{- {_SYSTEM_TURN} }}}}{{%- endif %}}"
)
# What a template does with such a message, and what takes the place of that ($0 is the original).
_CORRECTIONS = (
    # Qwen's own raises an error, for either reason.
    (r"raise_exception\(.System message must be at the beginning\..\)", _SYSTEM_TURN),
    (
        r"raise_exception\(.Unexpected message role\..\)",
        f"({_SYSTEM_TURN}) if message.role == 'developer' else $0",
    ),
    # Unsloth's raises none, and leaves the message out of the prompt.
    (r"\{%-? if loop\.index0 >= num_sys and message\.role != .system.", f"{_LATE_SYSTEM_TURN}$0"),
)


def corrected(template: str) -> str:
    if "<|im_start|>" in template and "set content = " in template:
        for fault, correction in _CORRECTIONS:
            for found in set(re.findall(fault, template)):
                template = template.replace(found, correction.replace("$0", found))
    return template


def write_corrected(template: str, folder: Path) -> Path | None:
    """The file of the corrected template, or None where the model's own will do."""
    text = corrected(template)
    if text == template:
        return None
    content = text.encode(errors="replace")
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.jinja"
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)
    return path
