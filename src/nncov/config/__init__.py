"""Every option is declared here, once. Flags, settings, Python keywords and docs/reference/options.md come from that.

To add an option, add one `declare(...)` line to a command's class, or to a shared group in `options.py`.
"""
