"""Text on its way to a terminal."""


def printable(text: str) -> str:
    """Spells out control characters, with which a file's text or name could clear or restyle the screen."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
