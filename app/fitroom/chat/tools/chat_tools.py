"""The tool servers of the window: those that are saved, those that run, and their approvals."""

from collections.abc import Mapping, Sequence
from functools import partial

from fitroom.chat.calling import Tool, Tools
from fitroom.chat.conversation import Conversation
from fitroom.chat.tools.approvals import Approvals
from fitroom.chat.tools.servers import SavedServers, ToolServer
from fitroom.chat.tools.toolbox import Toolbox, tools_tokens
from fitroom.chat.wording import counted
from fitroom.core.errors import FitroomError
from fitroom.core.feed import Feed
from fitroom.core.task import Task
from fitroom.storage.workspace import Workspace


class ChatTools:
    def __init__(self, workspace: Workspace) -> None:
        self.saved = SavedServers(workspace)
        self.toolbox = Toolbox(self.saved.get)
        self.approvals = Approvals()
        self.costs: Feed[Mapping[str, int]] = Feed({})  # prompt tokens, by each server that has run

    def of_chat(self, chat: Conversation, task: Task) -> Tools:
        """Start the servers that the chat has chosen, and return their tools."""
        chosen = [name for name in chat.options.tool_servers if name in self.saved.names()]
        return Tools(self._tools(chosen, task), partial(self.approvals.ask, chat.id, task.cancel))

    def start(self, name: str, task: Task) -> str:
        """Start a server, and return a line that says how many tools and tokens it adds."""
        tools = self._tools([name], task)
        return f"{counted(len(tools), 'tool')} · about {counted(tools_tokens(tools), 'token')}"

    def descriptions(self) -> dict[str, str]:
        """Return each saved server's description, or the reason why it cannot be read."""
        found = {}
        for name in self.saved.names():
            try:
                found[name] = self._description(name)
            except FitroomError as error:
                found[name] = error.message
        return found

    def add(self, servers: Sequence[ToolServer]) -> dict[str, str]:
        """Save servers, and return the descriptions of all that are saved.

        A server replaces one of the same name, but does not inherit its approvals.
        """
        self.saved.add(servers)
        for server in servers:
            self._forget(server.name)
        return self.descriptions()

    def remove(self, name: str) -> dict[str, str]:
        self.saved.remove(name)
        self._forget(name)
        return self.descriptions()

    def _description(self, name: str) -> str:
        server = self.saved.get(name)
        lines = [server.mask.text(server.description), server.warning]
        if self.saved.is_in_plain_file(name):
            lines.append("It is saved in secrets.json, and not in the system's keyring.")
        return "\n".join(filter(None, lines))

    def _tools(self, names: Sequence[str], task: Task) -> list[Tool]:
        tools = self.toolbox.tools(names, task)
        costs = {name: tools_tokens([t for t in tools if t.server == name]) for name in names}
        self.costs.publish({**self.costs.value, **costs})
        return tools

    def _forget(self, name: str) -> None:
        self.approvals.forget(name)
        self.toolbox.stop(name)
