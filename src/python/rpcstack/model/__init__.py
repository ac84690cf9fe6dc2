"""The implementation of `rpcstack tune` and of rpcstack.tuning.tune_model()."""


def escape_text(text: str) -> str:
    """Keeps a name from a model's file from controlling the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
