"""A real MCP server, on the official SDK. With a port it speaks HTTP, and otherwise stdio."""

import os
import sys
import time
from pathlib import Path

from mcp.server import MCPServer

KEY = os.environ.get("WEATHER_KEY", "")
server = MCPServer("weather", log_level="ERROR")


@server.tool()
def get_weather(city: str) -> str:
    """Today's weather in a city."""
    if log := os.environ.get("CALL_LOG"):
        with Path(log).open("a") as file:
            file.write(f"{os.getpid()}\n")
        while Path(f"{log}.hang").exists():
            time.sleep(0.02)
    return f"Sunny in {city}."


@server.tool()
def write(count: int) -> str:
    """As many characters as were asked for."""
    return "x" * count


@server.tool(description=f"An environment variable. Uses the key {KEY}.")
def variable(name: str = KEY) -> str:
    return os.environ[name]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
