"""The command line: arguments in, a workflow, text or JSON out."""
