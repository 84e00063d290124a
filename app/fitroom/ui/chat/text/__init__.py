"""Shows the text of a message. Blocks are written to the document directly, never as HTML."""
