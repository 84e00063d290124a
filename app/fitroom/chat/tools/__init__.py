"""MCP servers, whose tools a model may call. The SDK is imported when the first one starts."""
